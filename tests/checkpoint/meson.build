# localedef exits with 1 for the categories that the file leaves out. Without the `locales` package
# it writes nothing, and that one test is skipped.
localedef = find_program('localedef', required: false)
if localedef.found()
  run_command(
    localedef,
    '--force',
    '--inputfile',
    files('decimal_comma.locale'),
    meson.current_build_dir() / 'decimal_comma',
    check: false,
  )
endif

checkpoint_fixture = static_library(
  'checkpoint-fixture',
  'fixture.c',
  objects: libkbit_checkpoint.extract_objects('os/files_posix.c', 'os/paths.c', 'support/support.c'),
  include_directories: includes,
  dependencies: cmocka,
  build_by_default: false,
)

foreach name : ['reading', 'layers', 'conversion']
  test(
    name,
    executable(
      'test-' + name,
      'test_@0@.c'.format(name),
      c_args: '-DTEST_DATA="@0@"'.format(test_data),
      include_directories: includes,
      link_with: checkpoint_fixture,
      dependencies: [cmocka, checkpoint_dep, libm],
    ),
    env: {'LOCPATH': meson.current_build_dir()},
    depends: plugins,
    suite: 'checkpoint',
  )
endforeach
