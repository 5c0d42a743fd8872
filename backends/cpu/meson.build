cpu_args = [
  '-DCPU_ARCH="@0@"'.format(host_machine.cpu_family()),
  # Scratch memory is read as words of several types.
  '-fno-strict-aliasing',
  # Lets the compiler vectorise conditional arithmetic; no result changes.
  '-fno-trapping-math',
]
cpu_deps = [common_dep, dependency('openmp'), threads]

# Each tier's sources are built with its own instruction set, and only entered where it runs.
cpu_tiers = {'portable': {'sources': files('loops.c', 'portable.c'), 'args': []}}
cpu_tier_choice = files('tiers_generic.c')

cpu_tier_libraries = []
foreach name, tier : cpu_tiers
  cpu_tier_libraries += static_library(
    'kbit-cpu-' + name,
    tier['sources'],
    c_args: [cpu_args, tier['args'], '-DCPU_TIER=' + name],
    dependencies: cpu_deps,
    override_options: ['optimization=3'],
    gnu_symbol_visibility: 'hidden',
    pic: true,
  )
endforeach

cpu_plugin = shared_module(
  'kbit-cpu',
  'blockwise.c',
  'dots.c',
  'int8_codec.c',
  'int8_matmul.c',
  'matmul.c',
  'optimizer.c',
  'panel.c',
  'plugin.c',
  'product.c',
  'run.c',
  'system_linux.c',
  'tiles.c',
  cpu_tier_choice,
  name_prefix: '',
  c_args: cpu_args,
  dependencies: cpu_deps,
  link_with: cpu_tier_libraries,
  link_args: plugin_link_args,
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_dir: plugin_dir,
)
plugins += cpu_plugin
backend_summary += {'cpu': 'built; tiers: ' + ', '.join(cpu_tiers.keys())}
