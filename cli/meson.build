cli_sources = files(
  'device.c',
  'interrupt.c',
  'main.c',
  'options.c',
  'output.c',
  'progress.c',
  'system_@0@.c'.format(os),
)
cli_dependencies = [kbit_dep, dependency('jansson'), libdl, libm]
if windows
  cli_dependencies += declare_dependency(link_args: '-municode')
endif

# One line for each subcommand.
cli_sources += files('devices.c', 'gpus.c', 'gpus_@0@.c'.format(system_name), 'inventory.c')
cli_dependencies += common_dep
cli_sources += files('doctor.c', 'doctor_diagnosis.c', 'doctor_probe.c')
cli_sources += files('doctor_text.c', 'doctor_variables.c', 'doctor_@0@.c'.format(system_name))
cli_sources += files('child.c', 'child_@0@.c'.format(os), 'demangle_@0@.c'.format(os))
cli_sources += files('check.c')
cli_dependencies += check_dep
cli_sources += files('conversion.c', 'dequantize.c', 'inspect.c', 'quantize.c')
cli_dependencies += checkpoint_dep
cli_sources += files('bench.c', 'bench_layer.c', 'bench_model.c', 'bench_ops.c')
cli_sources += files('bench_report.c', 'bench_timer.c')
cli_dependencies += threads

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
