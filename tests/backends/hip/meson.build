msgpack = dependency('msgpack-c', 'msgpack', required: get_option('tests'))
if not msgpack.found() or not hip_clang.version().version_compare('>= 19')
  summary('hip tests', 'left out: need libmsgpack-dev and clang 19 or later')
  subdir_done()
endif

# Sanitizers cannot follow a switch of stacks, and an audit library runs before their runtime.
unsanitized = ['b_sanitize=none', 'optimization=2']
fibers = shared_library(
  'fibers',
  'fibers.c',
  'stacks_@0@.c'.format(os),
  include_directories: includes,
  c_args: cc.get_supported_arguments('-fcf-protection=none'),
  link_args: windows ? [] : ['-Wl,-Bsymbolic-functions'],
  override_options: unsanitized,
)

# The kernels as the stand-in runs them. The tuned ones differ with the chip.
tuned_source = files('../../../backends/hip/kernels/tuned.cl')
host_kernel_sources = {'portable': ['portable.cl']}
if not windows
  host_kernel_sources += {
    'planted_wave': ['planted_wave.cl'],
    'planted_tuned': ['planted_tuned.cl', '-D__GFX11__'],
  }
endif
foreach target, macros : {
  'gfx908': ['-D__GFX9__', '-D__gfx908__'],
  'gfx90a': ['-D__GFX9__', '-D__gfx90a__'],
  'gfx942': ['-D__GFX9__', '-D__gfx942__'],
  'gfx950': ['-D__GFX9__', '-D__gfx950__'],
  'gfx1030': [],
  'gfx1151': ['-D__GFX11__'],
  'gfx1201': ['-D__GFX12__'],
}
  if target in hip_targets
    host_kernel_sources += {target: [tuned_source, macros]}
  endif
endforeach
# The kernels take a long to have 64 bits. Cygwin's target has that, and Windows' calling convention.
host_kernel_flags = windows ? ['--target=x86_64-pc-cygwin', '-ffreestanding', '-fbuiltin'] : [
  '-fPIC',
  '-fno-semantic-interposition',
]
host_kernels = []
foreach name, source : host_kernel_sources
  object = custom_target(
    input: source[0],
    output: 'kernels-@0@.o'.format(name),
    depfile: 'kernels-@0@.d'.format(name),
    command: [
      [hip_clang, '-c', host_kernel_flags, '-O2', '-march=native', '-ffp-contract=off'],
      ['-fno-math-errno', '-fno-strict-aliasing', '-Wno-pass-failed', '-Wno-psabi'],
      ['-I' + meson.project_source_root(), hip_defines],
      ['-DKB_DIALECT_HEADER="tests/backends/hip/host_dialect.h"', source.get(1, [])],
      ['-MMD', '-MF', '@DEPFILE@', '-x', 'c', '@INPUT@', '-o', '@OUTPUT@'],
    ],
  )
  host_kernels += shared_module(
    'kernels-' + name,
    object,
    name_prefix: '',
    link_with: fibers,
    dependencies: libm,
    override_options: unsanitized,
  )
endforeach

stand_ins = {}
foreach name, defines : {
  '5': ['-DSTAND_IN_MAJOR=5'],
  '6': ['-DSTAND_IN_MAJOR=6'],
  'incomplete': ['-DSTAND_IN_MAJOR=6', '-DSTAND_IN_LACKS_A_FUNCTION'],
}
  if windows and name != '6'
    continue
  endif
  stand_ins += {
    name: shared_library(
      'amdhip64-stand-in-' + name,
      ['devices.c', 'execute.c', 'memory.c', 'metadata.c', 'modules.c', 'streams.c'],
      'host_@0@.c'.format(os),
      include_directories: includes,
      c_args: [defines, '-DSTAND_IN_KERNEL_DIR="@0@"'.format(meson.current_build_dir())],
      link_with: fibers,
      build_rpath: meson.current_build_dir(), # tests link to it from other folders
      dependencies: [msgpack, threads, libdl, utf8_dep],
    ),
  }
endforeach

# tests/windows runs the command on the stand-in instead.
if windows
  subdir_done()
endif

shared_module('hide-runtime', 'hide_runtime.c', name_prefix: '', override_options: unsanitized)

test(
  'hip-code-objects',
  executable(
    'test-code-objects',
    'test_code_objects.c',
    'metadata.c',
    include_directories: includes,
    dependencies: [cmocka, hip_code_dep, msgpack],
  ),
  suite: 'hip',
)

programs = {}
foreach major : ['5', '6']
  foreach name : ['check', 'runtime']
    programs += {
      name + major: executable(
        'test-@0@-@1@'.format(name, major),
        'test_@0@.c'.format(name),
        link_with: stand_ins[major],
        dependencies: [cmocka, check_dep],
      ),
    }
  endforeach
  if 'gfx1151' in hip_targets
    test(
      'hip-runtime-' + major,
      programs['runtime' + major],
      env: {'STAND_IN_GPUS': 'gfx1151,gfx1151'},
      depends: [plugins, host_kernels],
      suite: 'hip',
    )
  endif
endforeach

# Each wave size and each layout of the properties goes through every op. Other chips and tiers
# differ only in their products.
tuned_ops = 'int8_matmul,int8_linear,matmul4,matmul4_backward'
tuned_ops += ',matmul4_grouped,matmul4_grouped_backward'
check_runs = [['gfx1151:xnack-', '6', 'quick', 'matrix', 'matmul4,int8_matmul']]
if get_option('b_sanitize') == 'none'
  check_runs = [
    ['gfx1151:xnack-', '6', 'full', 'portable'],
    ['gfx942:sramecc+:xnack-', '5', 'quick', 'portable'],
    ['gfx1151', '5', 'quick', 'matrix', tuned_ops],
    ['gfx942', '6', 'quick', 'matrix', tuned_ops],
    ['gfx1030', '5', 'quick', 'dot', 'matmul4,int8_matmul'],
  ]
  foreach chip : ['gfx908', 'gfx90a', 'gfx950', 'gfx1201']
    check_runs += [[chip, '6', 'quick', 'matrix', 'matmul4_backward,int8_matmul']]
  endforeach
endif
foreach run : check_runs
  chip = run[0].split(':')[0]
  if chip in hip_targets
    test(
      'hip-check-@0@-@1@'.format(chip, run[3]),
      programs['check' + run[1]],
      args: [run[2], run[3], run.get(4, [])],
      env: {'STAND_IN_GPUS': run[0], 'MALLOC_PERTURB_': '0', 'OMP_WAIT_POLICY': 'passive'},
      depends: [plugins, host_kernels],
      suite: 'hip',
      priority: 2,
      timeout: 600,
    )
  endif
endforeach
