xpu_option = get_option('xpu')
xpu_clang = find_program('clang-22', 'clang', required: false)

# The loader is opened at run time, so only its header is needed.
xpu_obstacle = ''
if xpu_option.disabled()
  xpu_obstacle = '-Dxpu=disabled'
elif not cc.has_header('level_zero/ze_api.h')
  xpu_obstacle = 'needs the Level Zero headers: install libze-dev'
elif not xpu_clang.found() or not xpu_clang.version().version_compare('>= 22')
  xpu_obstacle = 'needs clang 22 or later: install clang-22'
elif 'spirv64' not in run_command(xpu_clang, '-print-targets', check: false).stdout()
  xpu_obstacle = 'needs a clang with the SPIR-V target: install clang-22'
endif
if xpu_obstacle != ''
  if xpu_option.enabled()
    error('the xpu plugin ' + xpu_obstacle)
  endif
  backend_summary += {'xpu': 'left out: ' + xpu_obstacle}
  subdir_done()
endif

# A kernel's parameters occupy its registers.
xpu_defines = ['-DGPU_STEP_TENSORS=8']

# LLVM's passes stay off: they make integers of odd widths, which the SPIR-V target miscompiles.
# The driver optimizes.
xpu_compile = [
  [xpu_clang, '-x', 'cl', '-cl-std=CL2.0', '--target=spirv64v1.2'],
  ['-O2', '-Xclang', '-disable-llvm-passes', '-mllvm', '-disable-lsr'],
  ['-mllvm', '--spirv-ext=+SPV_INTEL_subgroups'],
  ['-Wall', '-Wno-unused-function', get_option('werror') ? ['-Werror'] : []],
  ['-I' + meson.project_source_root(), xpu_defines],
  ['-MMD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
]
xpu_sources = {
  # With narrow registers, 16 lanes of the 8-bit step do not fit even the large file.
  'optimizer8': [gpu_kernel_sources['optimizer'], '-DKB_SUB_GROUP=8'],
  # Nor do those of the GEMV kernels.
  'matmul8': [gpu_kernel_sources['matmul'], '-DKB_ROOMY_SUB_GROUP=8'],
  'xmx8': [files('xmx.cl'), '-DKB_SUB_GROUP=8'],
  'xmx16': [files('xmx.cl'), '-DKB_SUB_GROUP=16'],
}
foreach family, source : gpu_kernel_sources
  xpu_sources += {family: [source, '-DKB_SUB_GROUP=16']}
endforeach

xpu_includes = []
xpu_definitions = []
foreach name, source : xpu_sources
  finished = custom_target(
    input: custom_target(
      input: source[0],
      output: name + '.raw',
      depfile: name + '.d',
      command: [xpu_compile, source[1]],
    ),
    output: [name + '.spv', name + '.inc'],
    command: [find_program('finish_spirv.py'), '@INPUT@', '@OUTPUT@'],
  )
  xpu_includes += finished[1]
  xpu_definitions += 'static const uint32_t @0@_words[] = {\n#include "@0@.inc"\n};'.format(name)
endforeach

# What the driver builds for each module: its SPIR-V, and whether it needs twice the registers so as
# not to spill. Narrow registers have 32 bytes, as on dg2, and wide ones 64, as on pvc.
xpu_forms = {
  'narrow': {
    'codec': ['codec', false],
    'int8': ['int8', true],
    'matmul': ['matmul8', true],
    'optimizer': ['optimizer8', true],
    'xmx': ['xmx8', false],
  },
  'wide': {
    'codec': ['codec', false],
    'int8': ['int8', false],
    'matmul': ['matmul', true],
    'optimizer': ['optimizer', true],
    'xmx': ['xmx16', true],
  },
}
foreach form, modules : xpu_forms
  foreach module, choice : modules
    options = '-ze-fp32-correctly-rounded-divide-sqrt -ze-opt-greater-than-4GB-buffer-required'
    options += choice[1] ? ' -ze-opt-large-register-file' : ''
    xpu_definitions += '#define @0@ {@1@_words, sizeof @1@_words, "@2@"}'.format(
      (module + '_' + form).to_upper(),
      choice[0],
      options,
    )
  endforeach
endforeach
configure_file(
  input: 'module_images.h.in',
  output: 'module_images.h',
  configuration: {'definitions': '\n'.join(xpu_definitions)},
)

xpu_plugin = shared_module(
  'kbit-xpu',
  'loader.c',
  'marks.c',
  'modules.c',
  'plan_xmx.c',
  'plugin.c',
  'properties.c',
  'runtime.c',
  'stream.c',
  'system_linux.c',
  gpu_planner_sources,
  gpu_self_test_sources,
  xpu_includes,
  name_prefix: '',
  c_args: xpu_defines,
  dependencies: [common_dep, threads, dependency('dl')],
  link_args: plugin_link_args,
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_dir: plugin_dir,
)
plugins += xpu_plugin
backend_summary += {'xpu': 'built as SPIR-V'}
