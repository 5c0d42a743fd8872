cuda_option = get_option('cuda')
if meson.is_cross_build() and not cuda_option.disabled()
  cuda_option.require(false, error_message: 'the cuda plugin cannot be cross-compiled')
  backend_summary += {'cuda': 'left out: cannot be cross-compiled'}
  subdir_done()
endif
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: cuda_option)
cuda_toolkits = {}
if nvcc.found()
  cuda_toolkits += {'cuda': nvcc}
else
  backend_summary += {
    'cuda': 'left out: ' + (cuda_option.disabled() ? '-Dcuda=disabled' : 'needs nvcc, from CUDA 12.9 or later'),
  }
endif
# kbit-cuda-12.so sorts after kbit-cuda.so, so it serves only where that finds no device.
if get_option('cuda12_nvcc') != ''
  cuda_toolkits += {'cuda-12': find_program(get_option('cuda12_nvcc'))}
endif

cuda_planner_sources = files(
  'direct/plan.c',
  'gemv/plan.c',
  'imma/plan.c',
  'selection.c',
  'slab/plan.c',
  'tile/choice.c',
  'tile/plan.c',
  'weights/layout.c',
)
cuda_vendor_sources = files(
  'vendor/crossovers.c',
  'vendor/gemm.c',
  'vendor/launch.c',
  'vendor/products.c',
  'vendor/routes.c',
)

foreach variant, toolkit : cuda_toolkits
  # Prints the toolkit's folders, the architectures that the option stands for, and its release.
  probe = run_command(
    'probe-toolkit',
    toolkit.full_path(),
    get_option('nvidia_targets'),
    check: false,
  )
  if probe.returncode() != 0
    cuda_option.require(false, error_message: probe.stderr().strip())
    backend_summary += {variant: 'left out: ' + probe.stderr().strip()}
    continue
  endif
  found = probe.stdout().strip().split('\n')
  cuda_include_dir = found[0]
  cuda_library_dir = found[1]
  cuda_architectures = found[2].split()
  is_cuda_12 = found[3] == '12'
  if variant == 'cuda-12' and not is_cuda_12
    error('-Dcuda12_nvcc names the compiler of CUDA ' + found[3])
  endif
  # Drivers before 550 cannot read the denser compression.
  cuda_compression = is_cuda_12 ? '-Xfatbin=-compress-all' : '--compress-mode=size'

  cuda_names = []
  cuda_codes = []
  foreach architecture : cuda_architectures
    cuda_names += 'sm_' + architecture
    cuda_codes += '-gencode=arch=compute_@0@,code=sm_@0@'.format(architecture)
  endforeach
  cuda_codes += '-gencode=arch=compute_@0@,code=compute_@0@'.format(cuda_architectures[-1])

  # Kernel parameters hold 32 KB on every GPU from Volta on.
  cuda_defines = ['-DGPU_STEP_TENSORS=256']
  cuda_units = {
    'direct_gemm': [files('direct/gemm.cu'), cuda_codes],
    'direct_gemv': [files('direct/gemv.cu'), cuda_codes],
    'gemv': [files('gemv/gemv.cu'), cuda_codes],
    'imma': [files('imma/gemv.cu'), cuda_codes],
    'round': [files('rounded/round.cu'), cuda_codes],
    'split_f32': [files('tile/split_f32.cu'), cuda_codes],
    'tile_mma': [files('tile/mma.cu'), cuda_codes],
    'vendor': [files('vendor/kernels.cu'), cuda_codes],
  }
  foreach family, source : gpu_kernel_sources
    family_args = [
      '-DKB_FAMILY_SOURCE="backends/gpu/kernels/@0@.cl"'.format(family),
      '-DKB_FAMILY_KERNELS=GPU_@0@_KERNELS'.format(family.to_upper()),
    ]
    cuda_units += {family: [files('portable.cu'), cuda_codes + family_args]}
  endforeach
  if '90' in cuda_architectures
    hopper_code = ['-gencode=arch=compute_90a,code=sm_90a']
    cuda_units += {
      'slab': [files('slab/slab.cu'), hopper_code],
      'tile_wgmma': [files('tile/wgmma.cu'), hopper_code],
      'tile_wgmma_packed': [files('tile/wgmma_packed.cu'), hopper_code],
    }
  endif

  cuda_objects = []
  foreach name, unit : cuda_units
    cuda_objects += custom_target(
      input: unit[0],
      output: '@0@.@1@.o'.format(name, variant),
      depfile: '@0@.@1@.d'.format(name, variant),
      command: [
        toolkit,
        ['-std=c++17', '-O3', '-fmad=false', cuda_compression],
        # With these, the objects need no C++ library.
        '-Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions,-fno-threadsafe-statics',
        get_option('werror') ? ['-Werror=all-warnings'] : [],
        ['-I' + meson.project_source_root(), cuda_defines, unit[1]],
        ['-MMD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
      ],
    )
  endforeach

  cuda_c_args = [
    cuda_defines,
    '-isystem' + cuda_include_dir,
    is_cuda_12 ? ['-include', meson.current_source_dir() / 'toolkit_12.h'] : [],
    '-DCUDA_ARCHITECTURES=' + ','.join(cuda_architectures),
    '-DCUDA_TARGET_NAMES="@0@"'.format('","'.join(cuda_names)),
    '-DCUDA_TARGET_LIST="@0@"'.format(' '.join(cuda_names)),
    'tile_wgmma' in cuda_units ? ['-DCUDA_HAS_WGMMA'] : [],
  ]
  cuda_dependencies = [
    common_dep,
    threads,
    cc.find_library('cudart_static', dirs: cuda_library_dir, static: true),
    cc.find_library('dl', required: false),
    cc.find_library('rt', required: false),
  ]
  cuda_plugin = shared_module(
    'kbit-' + variant,
    'launch.c',
    'plugin.c',
    'rounded/plan.c',
    'runtime.c',
    'sensors.c',
    'tensor_map.c',
    cuda_vendor_sources,
    cuda_planner_sources,
    gpu_planner_sources,
    gpu_self_test_sources,
    cuda_objects,
    name_prefix: '',
    c_args: cuda_c_args,
    dependencies: cuda_dependencies,
    link_args: [plugin_link_args, '-Wl,--exclude-libs,ALL'],
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_dir: plugin_dir,
  )
  plugins += cuda_plugin
  backend_summary += {variant: 'built for ' + ' '.join(cuda_names) + ' and PTX'}
endforeach
