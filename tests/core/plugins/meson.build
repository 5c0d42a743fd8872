# Plugins for the tests of the core and of the doctor. None is named kbit-*, so each test links the
# ones that it wants into a folder of its own.
test_plugin_dir = meson.current_build_dir()
unchecked = ['b_lundef=false', 'b_asneeded=false']

# A SONAME that no file has, and one whose file lacks the version that the plugin was linked with.
libraries = {
  'hole-in-dependency': {'c_args': ['-DFAULT_HOLE'], 'link_args': []},
  'missing-library': {'c_args': [], 'link_args': ['-Wl,-soname,libkbit-absent.so.1']},
  'newer-glibc': {
    'c_args': [],
    'link_args': [
      '-Wl,-soname,libutil.so.1',
      '-Wl,--version-script=' + meson.current_source_dir() / 'future.map',
    ],
  },
}
stubs = {
  'discrete': {},
  'integrated': {'c_args': '-DKINDS=KBIT_DEVICE_INTEGRATED_GPU'},
  'two-gpus': {'c_args': '-DKINDS=KBIT_DEVICE_INTEGRATED_GPU,KBIT_DEVICE_DISCRETE_GPU'},
  'one-unsupported': {
    'c_args': ['-DKINDS=KBIT_DEVICE_DISCRETE_GPU,KBIT_DEVICE_INTEGRATED_GPU', '-DFAULT_UNSUPPORTED'],
  },
}
foreach name, arguments : libraries
  needed = shared_library(
    'of-' + name, 'dependency.c', override_options: unchecked, kwargs: arguments,
  )
  stubs += {
    name: {'c_args': '-DFAULT_DEPENDENCY', 'link_with': needed, 'build_rpath': test_plugin_dir},
  }
endforeach
foreach fault : [
  'crash', 'exit', 'failing-init', 'failing-prepare', 'hang', 'no-device', 'no-entry', 'other-abi',
  'short-table', 'silent-init', 'undefined-data', 'undefined-function', 'unsupported',
]
  stubs += {fault: {'c_args': '-DFAULT_' + fault.underscorify().to_upper()}}
endforeach

test_plugins = [
  shared_module(
    'fake',
    'fake.c',
    name_prefix: '',
    c_args: '-DCPU_PLUGIN_PATH="@0@"'.format(cpu_plugin.full_path()),
    include_directories: includes,
    dependencies: dependency('dl'),
    gnu_symbol_visibility: 'hidden',
  ),
  shared_module('two-routes', 'two_routes.c', name_prefix: '', include_directories: public_includes),
]
foreach name, arguments : stubs
  test_plugins += shared_module(
    name,
    'stub.c',
    name_prefix: '',
    include_directories: public_includes,
    override_options: unchecked,
    kwargs: arguments,
  )
endforeach
