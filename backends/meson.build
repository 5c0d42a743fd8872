subdir('cpu')
subdir('gpu')
subdir('cuda')
subdir('xpu')
