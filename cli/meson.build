cli_sources = files(
  'device.c',
  'interrupt.c',
  'main.c',
  'options.c',
  'output.c',
  'progress.c',
)
cli_dependencies = [kbit_dep, dependency('jansson'), libm]

# One line for each subcommand.
cli_sources += files('check.c')
cli_dependencies += check_dep

kbit_command = executable(
  'kbit',
  cli_sources,
  include_directories: includes,
  dependencies: cli_dependencies,
  install: true,
  install_rpath: '$ORIGIN/..' / get_option('libdir'),
)
