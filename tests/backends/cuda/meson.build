# The sensors need no GPU and no device code, only an NVML to open.
fake_nvml = shared_library('nvidia-ml', 'fake_nvml.c', soversion: 1, include_directories: includes)
test(
  'cuda-sensors',
  executable(
    'test-sensors',
    'test_sensors.c',
    meson.project_source_root() / 'backends/cuda/sensors.c',
    c_args: '-isystem' + cuda_include_dir,
    include_directories: includes,
    dependencies: [cmocka, dependency('dl')],
    link_with: fake_nvml,
  ),
  suite: 'backends',
)

# The device code is linked for its tables of kernels, and never runs.
test(
  'cuda-planners',
  executable(
    'test-planners',
    'coverage.c',
    'test_planners.c',
    cuda_planner_sources,
    gpu_planner_sources,
    gpu_self_test_sources,
    cuda_objects,
    c_args: cuda_c_args,
    include_directories: includes,
    dependencies: [cmocka, cuda_dependencies],
  ),
  suite: 'backends',
)

# The plugin for compute-sanitizer.
shared_module(
  'kbit-cuda',
  'small_gpu.c',
  objects: cuda_plugin.extract_all_objects(recursive: false),
  name_prefix: '',
  c_args: cuda_c_args,
  dependencies: cuda_dependencies,
  link_args: ['-Wl,--exclude-libs,ALL', '-Wl,--wrap=cudaDeviceGetAttribute,--wrap=gpu_self_test'],
  gnu_symbol_visibility: 'hidden',
)

# The vendor route needs no GPU either. Its stand-in asks for the fake by a soname that no file has,
# and so finds a library only once a test has loaded the fake.
fake_soname = 'libloaded-cublaslt.so'
fake_cublaslt = shared_module(
  'fake-cublaslt',
  'fake_cublaslt.c',
  meson.project_source_root() / 'check/numbers.c',
  link_args: '-Wl,-soname,' + fake_soname,
  include_directories: includes,
  dependencies: libm,
)
vendor_plugin = shared_module(
  'vendor-plugin',
  'vendor_kernels.c',
  'vendor_plugin.c',
  cuda_vendor_sources,
  meson.project_source_root() / 'backends/gpu/codebook.c',
  meson.project_source_root() / 'backends/gpu/plan.c',
  meson.project_source_root() / 'check/numbers.c',
  c_args: [
    '-isystem' + cuda_include_dir,
    '-fno-strict-aliasing',
    '-DVENDOR_PANEL_BYTES=49152',
    '-DVENDOR_LIBRARIES="@0@"'.format(fake_soname),
    '-DCPU_PLUGIN_PATH="@0@"'.format(cpu_plugin.full_path()),
  ],
  link_args: '-Wl,--wrap=gpu_weight_params',
  dependencies: [common_dep, threads, dependency('dl')],
  gnu_symbol_visibility: 'hidden',
)
test(
  'cuda-vendor',
  executable(
    'test-vendor',
    'test_vendor.c',
    c_args: [
      '-DVENDOR_PLUGIN_PATH="@0@"'.format(vendor_plugin.full_path()),
      '-DFAKE_LIBRARY_PATH="@0@"'.format(fake_cublaslt.full_path()),
    ],
    dependencies: [cmocka, check_dep, threads, dependency('dl')],
    link_with: core_fixture,
  ),
  env: {'MALLOC_PERTURB_': '0'},
  depends: [cpu_plugin, vendor_plugin, fake_cublaslt],
  suite: 'backends',
  timeout: 300,
)
