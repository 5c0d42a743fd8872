opencl = dependency('OpenCL', required: false)
ze_loader = cc.find_library('ze_loader', required: false)
if not opencl.found() or not ze_loader.found()
  summary('xpu tests', 'left out: need ocl-icd-opencl-dev and libze1')
  subdir_done()
endif

# Drivers and cmocka dictate the parameters.
xpu_test_args = ['-Wno-unused-parameter']
xpu_standin = shared_module(
  'ze_standin',
  'standin_device.c',
  'standin_memory.c',
  'standin_module.c',
  'standin_queue.c',
  'standin_unused.c',
  c_args: [
    xpu_test_args,
    '-DDPAS_EMULATION="@0@"'.format(meson.current_source_dir() / 'standin_dpas.cl'),
  ],
  include_directories: includes,
  dependencies: [opencl, threads],
)
xpu_caller = shared_library(
  'caller',
  'caller.c',
  include_directories: includes,
  dependencies: ze_loader,
)
shared_module(
  'sycl',
  'fake_sycl.c',
  c_args: xpu_test_args,
  include_directories: includes,
  link_with: xpu_caller,
)

xpu_programs = {}
foreach name : ['kernels', 'runtime']
  xpu_programs += {
    name: executable(
      'test-' + name,
      'test_@0@.c'.format(name),
      '../../check/fixture.c',
      c_args: xpu_test_args,
      link_with: xpu_caller,
      dependencies: [cmocka, check_dep, threads],
    ),
  }
endforeach

xpu_validated = {'ZE_ENABLE_VALIDATION_LAYER': '1', 'ZE_ENABLE_PARAMETER_VALIDATION': '1'}
foreach driver, variables : {
  'old': xpu_validated,
  'in-order': {'STANDIN_IN_ORDER': '1'},
  'in-order-validated': xpu_validated + {'STANDIN_IN_ORDER': '1'},
}
  test(
    'xpu-runtime-' + driver,
    xpu_programs['runtime'],
    env: variables + {
      'KBIT_BACKEND': 'xpu:0',
      'STANDIN_DEVICES': 'dg2,pvc',
      'ZE_ENABLE_ALT_DRIVERS': xpu_standin.full_path(),
    },
    depends: [plugins, xpu_standin],
    suite: 'xpu',
  )
endforeach
