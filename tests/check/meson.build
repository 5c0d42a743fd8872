harness_test = executable('test-harness', 'test_harness.c', dependencies: [cmocka, check_dep])
foreach backend : backend_summary.keys()
  if backend_summary[backend].startswith('built')
    test('harness-' + backend, harness_test, args: backend, depends: plugins, suite: 'check', timeout: 900)
  endif
endforeach

faulty_plugin = shared_module(
  'kbit-faulty',
  'faulty_plugin.c',
  'faulty_runtime.c',
  name_prefix: '',
  include_directories: includes,
  dependencies: dependency('dl'),
  gnu_symbol_visibility: 'hidden',
)
test(
  'planted-faults',
  executable('test-faults', 'test_faults.c', dependencies: [cmocka, check_dep]),
  env: {
    'KBIT_PLUGIN_PATH': meson.current_build_dir(),
    'KBIT_TEST_CPU_PLUGIN': cpu_plugin.full_path(),
  },
  depends: [plugins, faulty_plugin],
  suite: 'check',
  timeout: 300,
)
