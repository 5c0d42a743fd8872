# The harness reserves far more than it touches, and perturbing would touch all of it.
harness_env = {'MALLOC_PERTURB_': '0', 'OMP_WAIT_POLICY': 'passive'}

harness_test = executable('test-harness', 'test_harness.c', dependencies: [cmocka, check_dep])
# Under a sanitizer the default set takes minutes, and the quick one reaches the same kernels.
harness_filter = get_option('b_sanitize') == 'none' ? [] : ['*_pass*']
foreach plugin : plugins
  backend = plugin.name().split('-')[1]
  test(
    'harness-' + backend,
    harness_test,
    args: [backend, harness_filter],
    env: harness_env,
    depends: plugins,
    suite: 'check',
    priority: 1,
    timeout: 300,
  )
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
  env: harness_env + {
    'KBIT_PLUGIN_PATH': meson.current_build_dir(),
    'KBIT_TEST_CPU_PLUGIN': cpu_plugin.full_path(),
  },
  depends: [plugins, faulty_plugin],
  suite: 'check',
  timeout: 300,
)

test(
  'numbers',
  executable('test-numbers', 'test_numbers.c', dependencies: [cmocka, check_dep]),
  suite: 'check',
)
test(
  'values',
  executable('test-values', 'test_values.c', 'fixture.c', dependencies: [cmocka, check_dep]),
  depends: plugins,
  suite: 'check',
)
test(
  'vectors',
  executable(
    'test-vectors',
    'test_vectors.c',
    'vectors_optimizer.c',
    'fixture.c',
    dependencies: [cmocka, check_dep, checkpoint_dep, jansson],
  ),
  args: test_data,
  depends: plugins,
  suite: 'check',
)
