cli_sources = files(
  'support/device.c',
  'support/interrupt.c',
  'main.c',
  'support/members.c',
  'support/options.c',
  'support/output.c',
  'support/progress.c',
  'support/status_line.c',
  'os/clock.c',
  'os/system_@0@.c'.format(os),
)
cli_dependencies = [kbit_dep, dependency('jansson'), libdl, libm]
if windows
  cli_dependencies += declare_dependency(link_args: '-municode')
endif

# One line for each subcommand.
cli_sources += files('devices.c', 'inventory/devices.c', 'inventory/gpus.c')
cli_sources += files('inventory/match_@0@.c'.format(system_name))
cli_dependencies += common_dep
cli_sources += files('doctor.c', 'doctor/diagnosis.c', 'doctor/probe.c')
cli_sources += files('doctor/text.c', 'doctor/variables.c', 'doctor/machine_@0@.c'.format(system_name))
cli_sources += files('os/child.c', 'os/child_@0@.c'.format(os), 'doctor/demangle_@0@.c'.format(os))
cli_sources += files('check.c')
cli_dependencies += check_dep
cli_sources += files('support/conversion.c', 'support/hub.c', 'dequantize.c', 'inspect.c', 'quantize.c')
cli_sources += files('quantize/report.c', 'support/describe.c', 'support/sources.c')
cli_sources += files('os/python_@0@.c'.format(os))
cli_dependencies += checkpoint_dep
cli_sources += files('bench.c', 'bench/layer.c', 'bench/model.c', 'bench/ops.c')
cli_sources += files('bench/report.c', 'bench/timer.c')
cli_dependencies += threads
cli_sources += files('tune.c', 'tune/timing.c', 'tune/store_@0@.c'.format(os))

kbit_command = executable(
  'kbit',
  cli_sources,
  include_directories: includes,
  dependencies: cli_dependencies,
  install: true,
  install_rpath: '$ORIGIN/..' / get_option('libdir'),
)

install_man('kbit.1')
install_data('kbit.bash', rename: 'kbit', install_dir: get_option('datadir') / 'bash-completion/completions')
