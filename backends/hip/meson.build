hip_option = get_option('hip')
hip_targets = []
hip_clang = find_program(
  ['clang-23', 'clang-22', 'clang-21', 'clang-20', 'clang-19', 'clang-18'],
  ['amdclang', '/opt/rocm/llvm/bin/clang', 'clang'],
  required: false,
)
zlib = dependency('zlib', required: false)
hip_tool = find_program('code_objects.py')
hip_flags = ['--target=amdgcn-amd-amdhsa', '-nogpulib']

hip_obstacle = ''
if hip_option.disabled()
  hip_obstacle = '-Dhip=disabled'
elif not hip_clang.found() or not hip_clang.version().version_compare('>= 18')
  hip_obstacle = 'needs clang 18 or later: install clang-22 and lld-22'
elif not import('fs').is_absolute(
  run_command(hip_clang, hip_flags, '-print-prog-name=ld.lld', check: false).stdout().strip(),
)
  hip_obstacle = 'needs lld: install lld-' + hip_clang.version().split('.')[0]
elif not zlib.found()
  hip_obstacle = 'needs zlib: install zlib1g-dev'
endif
if hip_obstacle != ''
  if hip_option.enabled()
    error('the hip plugin ' + hip_obstacle)
  endif
  backend_summary += {'hip': 'left out: ' + hip_obstacle}
  subdir_done()
endif

choice = run_command(
  hip_tool,
  ['choose', hip_clang.full_path(), get_option('amd_targets')],
  check: false,
)
if choice.stderr().contains('found no AMD GPU') and hip_option.auto()
  backend_summary += {'hip': 'left out: ' + choice.stderr().strip()}
  subdir_done()
elif choice.returncode() != 0
  error(choice.stderr().strip())
elif choice.stderr() != ''
  warning(choice.stderr().strip())
endif

# A kernel's parameters must stay within 4 KB.
hip_defines = ['-DGPU_STEP_TENSORS=56']
hip_assemblies = {}
hip_objects = []
foreach line : choice.stdout().strip().split('\n')
  target = line.split()[0]
  compiled_for = line.split()[1]
  if compiled_for not in hip_assemblies
    hip_assemblies += {
      compiled_for: custom_target(
        input: 'kernels/all.cl',
        output: compiled_for + '.s',
        depfile: compiled_for + '.d',
        command: [
          [hip_clang, hip_flags, '-mcpu=' + compiled_for],
          '-mcode-object-version=' + line.split()[2],
          ['-x', 'cl', '-cl-std=CL2.0', '-cl-no-stdinc', '-cl-uniform-work-group-size'],
          ['-O3', '-ffp-contract=off', '-cl-fp32-correctly-rounded-divide-sqrt'],
          # Only the byte loops for ragged ends would be vectorized.
          ['-fno-vectorize', '-mllvm', '-amdgpu-internalize-symbols'],
          ['-Wall', '-Wno-unused-function', get_option('werror') ? ['-Werror'] : []],
          ['-I' + meson.project_source_root(), hip_defines, '-MMD', '-MF', '@DEPFILE@'],
          ['-S', '-fno-verbose-asm', '@INPUT@', '-o', '@OUTPUT@'],
        ],
      ),
    }
  endif
  hip_targets += target
  hip_objects += custom_target(
    input: hip_assemblies[compiled_for],
    output: target + '.hsaco',
    command: [
      [hip_tool, get_option('werror') ? ['--werror'] : []],
      ['assemble', hip_clang.full_path(), target, '@INPUT@', '@OUTPUT@'],
    ],
  )
endforeach

hip_code_dep = declare_dependency(
  link_with: static_library(
    'kbit-hip-code',
    'code_object.c',
    custom_target(
      input: hip_objects,
      output: 'embedded.c',
      command: [hip_tool, 'embed', '@OUTPUT@', '@INPUT@'],
    ),
    include_directories: includes,
    dependencies: zlib,
    gnu_symbol_visibility: 'hidden',
    pic: true,
  ),
  compile_args: hip_defines,
  dependencies: zlib,
)

plugins += shared_module(
  'kbit-hip',
  'api.c',
  'device.c',
  'plan_tuned.c',
  'plugin.c',
  'runtime.c',
  'system_@0@.c'.format(system_name),
  gpu_planner_sources,
  gpu_self_test_sources,
  name_prefix: '',
  dependencies: [common_dep, hip_code_dep, libdl],
  link_args: plugin_link_args,
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_dir: plugin_dir,
)
backend_summary += {'hip': 'built for ' + ' '.join(hip_targets)}
