foreach name : ['blocking', 'crowding', 'few_rows', 'int8_activations', 'packed', 'same_bits', 'system']
  test(
    'cpu-' + name,
    executable(
      'test-cpu-' + name,
      'cpu_@0@.c'.format(name),
      include_directories: includes,
      dependencies: [cmocka, kbit_dep, libm, dependency('openmp')],
    ),
    # More threads than processors must not spin, and large buffers need not be filled.
    env: {'MALLOC_PERTURB_': '0', 'OMP_WAIT_POLICY': 'passive'},
    depends: cpu_plugin,
    suite: 'backends',
    timeout: 300,
  )
endforeach
if is_variable('cuda_include_dir')
  subdir('cuda')
endif
if hip_targets.length() > 0
  subdir('hip')
endif
if is_variable('xpu_plugin')
  subdir('xpu')
endif
