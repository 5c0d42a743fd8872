cuda_option = get_option('cuda')
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: cuda_option)
if not nvcc.found()
  backend_summary += {
    'cuda': 'left out: ' + (cuda_option.disabled() ? '-Dcuda=disabled' : 'needs nvcc, from CUDA 13'),
  }
  subdir_done()
endif

# Prints the toolkit's folders, and the architectures that the option stands for.
probe = run_command(
  'probe-toolkit',
  nvcc.full_path(),
  get_option('nvidia_targets'),
  check: false,
)
if probe.returncode() != 0
  cuda_option.require(false, error_message: probe.stderr().strip())
  backend_summary += {'cuda': 'left out: ' + probe.stderr().strip()}
  subdir_done()
endif
found = probe.stdout().strip().split('\n')
cuda_include_dir = found[0]
cuda_library_dir = found[1]
cuda_architectures = found[2].split()

cuda_names = []
cuda_codes = []
foreach architecture : cuda_architectures
  cuda_names += 'sm_' + architecture
  cuda_codes += '-gencode=arch=compute_@0@,code=sm_@0@'.format(architecture)
endforeach
cuda_codes += '-gencode=arch=compute_@0@,code=compute_@0@'.format(cuda_architectures[-1])

# Kernel parameters hold 32 KB on every GPU that CUDA 13 supports.
cuda_defines = ['-DGPU_STEP_TENSORS=256']
cuda_units = {
  'stream': [files('stream.cu'), cuda_codes],
  'split_f32': [files('split_f32.cu'), cuda_codes],
  'tile_mma': [files('tile_mma.cu'), cuda_codes],
}
foreach family, source : gpu_kernel_sources
  family_args = [
    '-DKB_FAMILY_SOURCE="backends/gpu/kernels/@0@.cl"'.format(family),
    '-DKB_FAMILY_KERNELS=GPU_@0@_KERNELS'.format(family.to_upper()),
  ]
  cuda_units += {family: [files('portable.cu'), cuda_codes + family_args]}
endforeach
if '90' in cuda_architectures
  cuda_units += {'tile_wgmma': [files('tile_wgmma.cu'), ['-gencode=arch=compute_90a,code=sm_90a']]}
endif

cuda_objects = []
foreach name, unit : cuda_units
  cuda_objects += custom_target(
    name + '.cuda.o',
    input: unit[0],
    output: name + '.cuda.o',
    depfile: name + '.cuda.d',
    command: [
      nvcc,
      ['-std=c++17', '-O3', '-fmad=false', '--compress-mode=size'],
      # With these, the objects need no C++ library.
      '-Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions,-fno-threadsafe-statics',
      get_option('werror') ? ['-Werror=all-warnings'] : [],
      ['-I' + meson.project_source_root(), cuda_defines, unit[1]],
      ['-MMD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
    ],
  )
endforeach

plugins += shared_module(
  'kbit-cuda',
  'launch.c',
  'plan_stream.c',
  'plan_tile.c',
  'plugin.c',
  'runtime.c',
  'sensors.c',
  'tile_choice.c',
  gpu_planner_sources,
  cuda_objects,
  name_prefix: '',
  c_args: [
    cuda_defines,
    '-isystem' + cuda_include_dir,
    '-DCUDA_ARCHITECTURES=' + ','.join(cuda_architectures),
    '-DCUDA_TARGET_NAMES="@0@"'.format('","'.join(cuda_names)),
    '-DCUDA_TARGET_LIST="@0@"'.format(' '.join(cuda_names)),
    'tile_wgmma' in cuda_units ? ['-DCUDA_HAS_WGMMA'] : [],
  ],
  dependencies: [
    common_dep,
    threads,
    cc.find_library('cudart_static', dirs: cuda_library_dir, static: true),
    cc.find_library('dl', required: false),
    cc.find_library('rt', required: false),
  ],
  link_args: [plugin_link_args, '-Wl,--exclude-libs,ALL'],
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_dir: plugin_dir,
)
backend_summary += {'cuda': 'built for ' + ' '.join(cuda_names) + ' and PTX'}
