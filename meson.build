project(
  'kbit',
  'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>= 1.0',
  default_options: [
    'c_std=c11',
    'buildtype=release',
    'warning_level=2',
    'pkgconfig.relocatable=true',
  ],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-DKBIT_VERSION="@0@"'.format(meson.project_version()),
  # Every backend must round alike, so nothing fuses a multiply and an add unless it asks to.
  '-ffp-contract=off',
  '-fno-math-errno',
  cc.get_supported_arguments('-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wvla'),
  language: 'c',
)

# What differs between systems is in files named *_posix.c or *_linux.c, and *_windows.c.
windows = host_machine.system() == 'windows'
os = windows ? 'windows' : 'posix'
system_name = windows ? 'windows' : 'linux'
if windows
  add_project_arguments(
    '-D_WIN32_WINNT=0x0A00',
    '-DWIN32_LEAN_AND_MEAN',
    # gcc aligns the stack to 16 bytes only, and would spill AVX registers with aligned moves.
    cc.get_id() == 'gcc' ? ['-Wa,-muse-unaligned-vector-move'] : [],
    language: 'c',
  )
endif

includes = include_directories('.', 'include')
public_includes = include_directories('include')
libm = cc.find_library('m', required: false)
libdl = windows ? [] : dependency('dl')
threads = dependency('threads')

# Each backend adds its module to `plugins`, and a line to `backend_summary`.
plugin_dir = get_option(windows ? 'bindir' : 'libdir') / 'kbit'
plugin_link_args = cc.get_supported_link_arguments(
  # clang's sanitizers leave their symbols to the program, and need -Db_lundef=false.
  get_option('b_lundef') ? ['-Wl,--no-undefined'] : [],
  '-Wl,-z,nodelete',
  # A wheel has its copy of OpenMP beside libkbit.
  get_option('python') ? ['-Wl,-rpath,$ORIGIN/..'] : [],
)
plugins = []
backend_summary = {}

install_subdir('include/kbit', install_dir: get_option('includedir'))

subdir('common')
subdir('core')
subdir('backends')
if not windows
  subdir('core/kbit')
endif
subdir('checkpoint')
subdir('check')
subdir('cli')
subdir('examples')
if get_option('python')
  subdir('python')
endif
subdir('tests')

summary(backend_summary, section: 'Backends')
