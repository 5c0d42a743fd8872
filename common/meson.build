utf8_dep = []
if windows
  utf8_dep = declare_dependency(
    link_with: static_library('kbit-utf8', 'platform/utf8_windows.c', include_directories: includes),
  )
endif

common_dep = declare_dependency(
  link_with: static_library(
    'kbit-common',
    'numerics/code_table.c',
    'numerics/codebooks.c',
    'numerics/formats.c',
    'numerics/optimizer_rule.c',
    'platform/route_profile.c',
    windows ? ['platform/dxgi_windows.c'] : [
      'platform/amd_sysfs.c',
      'platform/device_access.c',
      'platform/sysfs.c',
    ],
    include_directories: includes,
    gnu_symbol_visibility: 'hidden',
    pic: true,
  ),
  include_directories: includes,
  dependencies: [libm, utf8_dep],
)
