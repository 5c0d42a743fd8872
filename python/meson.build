# The Python package. pyproject.toml turns it on; the libraries and plugins then go from libdir into
# a folder beside the package.
python = import('python').find_installation(pure: false)
package_dir = python.get_install_dir() / 'kbit'

shared_module(
  '_native',
  files(
    'native/devices.c',
    'native/dlpack.c',
    'native/fields.c',
    'native/module.c',
    'native/ops.c',
    'native/placement.c',
  ),
  name_prefix: '',
  name_suffix: 'abi3.so',
  c_args: '-DPy_LIMITED_API=0x030A0000',
  include_directories: includes,
  dependencies: [
    kbit_dep,
    python.dependency(include_type: 'system').partial_dependency(compile_args: true, includes: true),
  ],
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_dir: package_dir,
)

install_subdir(
  'kbit',
  install_dir: python.get_install_dir(),
  exclude_directories: [
    '__pycache__',
    '_architectures/__pycache__',
    '_compare/__pycache__',
    '_frameworks/__pycache__',
    '_graph/__pycache__',
    'bnb/__pycache__',
    'bnb/optimizers/__pycache__',
    'torch/__pycache__',
    'transformers/__pycache__',
    'transformers/_moe/__pycache__',
    'transformers/_packed/__pycache__',
  ],
)
python.install_sources('_kbit_startup.py', 'kbit.pth')

# A wheel's scripts folder lies at no fixed distance from its libraries, so the command lives in the
# package and a console script starts it.
executable(
  'kbit-command',
  objects: kbit_command.extract_all_objects(recursive: false),
  dependencies: cli_dependencies,
  install: true,
  install_dir: package_dir,
)

if not get_option('python_bundle')
  subdir_done()
endif

# These keep their names: a process holds one library of each name, so PyTorch's OpenMP is shared.
bundled = {
  'libgomp.so.1': 'libgomp1',
  'libjansson.so.4': 'libjansson4',
  'libltdl.so.7': 'libltdl7',
  'libpcre2-8.so.0': 'libpcre2-8-0',
}
# Debian's notices refer to these, and do not hold them.
notices = {
  'GPL-3': '/usr/share/common-licenses/GPL-3',
  'LGPL-2.1': '/usr/share/common-licenses/LGPL-2.1',
}
fs = import('fs')
foreach library, debian_package : bundled
  path = run_command(cc.cmd_array(), '-print-file-name=' + library, check: true).stdout().strip()
  if not fs.is_absolute(path)
    warning(library, 'was not found, so the wheel needs it from the system')
    continue
  endif
  configure_file(input: path, output: library, copy: true, install_dir: get_option('libdir'))
  notices += {debian_package + '.copyright': '/usr/share/doc' / debian_package / 'copyright'}
endforeach
foreach name, path : notices + {'README': meson.current_source_dir() / 'bundled.txt'}
  if fs.is_file(path)
    install_data(path, rename: name, install_dir: package_dir / 'licenses')
  endif
endforeach
