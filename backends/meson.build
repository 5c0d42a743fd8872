subdir('cpu')
subdir('gpu')
subdir('cuda')
