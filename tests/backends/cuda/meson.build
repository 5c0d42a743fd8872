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
