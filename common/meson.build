# What differs between systems is in files named *_posix.c or *_linux.c, and *_windows.c.
windows = host_machine.system() == 'windows'
os = windows ? 'windows' : 'posix'

utf8_dep = []
if windows
  add_project_arguments(
    '-D_WIN32_WINNT=0x0A00',
    '-DWIN32_LEAN_AND_MEAN',
    # gcc aligns the stack to 16 bytes only, and would spill AVX registers with aligned moves.
    cc.get_supported_arguments('-Wa,-muse-unaligned-vector-move'),
    language: 'c',
  )
  utf8_dep = declare_dependency(
    link_with: static_library('kbit-utf8', 'utf8_windows.c', include_directories: includes),
  )
endif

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
