utf8_dep = []
if windows
  utf8_dep = declare_dependency(
    link_with: static_library('kbit-utf8', 'utf8_windows.c', include_directories: includes),
  )
endif

common_dep = declare_dependency(
  link_with: static_library(
    'kbit-common',
    'code_table.c',
    'codebooks.c',
    'optimizer_rule.c',
    windows ? ['dxgi_windows.c'] : ['amd_sysfs.c', 'sysfs.c'],
    include_directories: includes,
    gnu_symbol_visibility: 'hidden',
    pic: true,
  ),
  include_directories: includes,
  dependencies: [libm, utf8_dep],
)
