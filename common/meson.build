common_dep = declare_dependency(
  link_with: static_library(
    'kbit-common',
    'amd_sysfs.c',
    'code_table.c',
    'codebooks.c',
    'optimizer_rule.c',
    'sysfs.c',
    include_directories: includes,
    gnu_symbol_visibility: 'hidden',
    pic: true,
  ),
  include_directories: includes,
  dependencies: libm,
)
