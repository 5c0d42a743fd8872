subdir('plugins')

core_fixture = static_library(
  'core-fixture',
  'fixture.c',
  'workload.c',
  c_args: '-DTEST_PLUGIN_DIR="@0@"'.format(test_plugin_dir),
  include_directories: includes,
  dependencies: [cmocka, kbit_dep, dependency('dl')],
)

core_tests = {
  'arguments': [],
  'convert': [],
  'fallback': [check_dep],
  'gpus': [],
  'loading': [ltdl],
  'runtime': [],
  'selection': [],
  'steps': [check_dep],
  'threads': [threads],
  'versions': [],
}
foreach name, needs : core_tests
  program = executable(
    'test-' + name,
    'test_@0@.c'.format(name),
    include_directories: includes,
    dependencies: [cmocka, kbit_dep, libm, needs],
    link_with: core_fixture,
  )
  test(name, program, depends: [plugins, test_plugins], suite: 'core', timeout: 300)
endforeach

test(
  'pe-check',
  executable(
    'test-pe-check',
    'test_pe_check.c',
    '../../core/os/pe_check.c',
    include_directories: includes,
    dependencies: [cmocka, kbit_dep],
  ),
  suite: 'core',
)
