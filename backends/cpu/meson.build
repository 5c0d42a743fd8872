cpu_args = [
  '-DCPU_ARCH="@0@"'.format(host_machine.cpu_family()),
  # Scratch memory is read as words of several types.
  '-fno-strict-aliasing',
  # Lets the compiler vectorise conditional arithmetic; no result changes.
  '-fno-trapping-math',
]
cpu_deps = [common_dep, dependency('openmp'), libdl, threads]

# Each part is built with its own instruction set, and only entered where that runs.
cpu_parts = {'portable': {'sources': files('kernels/loops.c', 'kernels/portable.c'), 'args': []}}
cpu_tiers = ['portable']
cpu_tier_choice = files('kernels/tiers_generic.c')
cpu_any_width_sources = files('vector/codec.c', 'vector/strips.c', 'vector/zero_points.c')
cpu_vector_sources = [cpu_any_width_sources, files('kernels/loops.c', 'vector/codec4.c', 'vector/product.c')]
if host_machine.cpu_family() == 'x86_64'
  subdir('x86')
elif host_machine.cpu_family() == 'aarch64'
  subdir('arm')
endif

# Only level 3 vectorises loops.c, but with sanitizers it takes minutes to build.
cpu_optimization = get_option('b_sanitize') == 'none' ? '3' : '1'
cpu_part_libraries = []
foreach name, part : cpu_parts
  if windows and name.startswith('amx')
    part += {'args': [part['args'], '-include', meson.current_source_dir() / 'x86/amx_windows.h']}
  endif
  cpu_part_libraries += static_library(
    'kbit-cpu-' + name,
    part['sources'],
    c_args: [cpu_args, part['args'], '-DCPU_TIER=' + name, '-DCPU_TIER_NAME="@0@"'.format(name)],
    dependencies: cpu_deps,
    override_options: ['optimization=' + cpu_optimization],
    gnu_symbol_visibility: 'hidden',
    pic: true,
  )
endforeach

cpu_plugin = shared_module(
  'kbit-cpu',
  'ops/blockwise.c',
  'product/choice.c',
  'product/dots.c',
  'product/dots_input.c',
  'ops/gather.c',
  'ops/int8_codec.c',
  'ops/int8_matmul.c',
  'product/low_rank.c',
  'ops/matmul.c',
  'ops/optimizer.c',
  'product/panel.c',
  'plugin.c',
  'product/product.c',
  'product/scales.c',
  'product/strips.c',
  'threads/run.c',
  'os/system_@0@.c'.format(system_name),
  'product/tiles.c',
  cpu_tier_choice,
  name_prefix: '',
  c_args: cpu_args,
  dependencies: cpu_deps,
  link_with: cpu_part_libraries,
  link_args: plugin_link_args,
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_dir: plugin_dir,
)
plugins += cpu_plugin
backend_summary += {'cpu': 'built; tiers: ' + ', '.join(cpu_tiers)}
