cli_sources = files(
  'device.c',
  'interrupt.c',
  'main.c',
  'options.c',
  'output.c',
  'progress.c',
)
cli_dependencies = [kbit_dep, dependency('jansson'), dependency('dl'), libm]

# One line for each subcommand.
cli_sources += files('devices.c', 'gpus.c', 'inventory.c')
cli_dependencies += common_dep
cli_sources += files('doctor.c', 'doctor_diagnosis.c', 'doctor_probe.c', 'doctor_system.c')
cli_sources += files('doctor_text.c', 'doctor_variables.c')
cli_sources += files('child_posix.c', 'demangle.c')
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
