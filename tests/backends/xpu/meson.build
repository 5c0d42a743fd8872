opencl = dependency('OpenCL', required: false)
if not opencl.found()
  subdir_done()
endif
standin = shared_module(
  'ze_standin',
  'standin_device.c',
  'standin_memory.c',
  'standin_module.c',
  'standin_queue.c',
  'standin_unused.c',
  c_args: [
    '-Wno-unused-parameter',
    '-DDPAS_EMULATION="@0@"'.format(meson.current_source_dir() / 'standin_dpas.cl'),
  ],
  include_directories: includes,
  dependencies: [opencl, threads],
)
