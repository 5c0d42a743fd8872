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
