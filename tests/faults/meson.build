if host_machine.system() != 'linux' or not cc.has_function('__libc_malloc')
  subdir_done()
endif

# A sanitizer calls these functions while it starts, before instrumented code may run.
faults = static_library(
  'faults',
  'allocations.c',
  'faults.c',
  'file_calls.c',
  c_args: ['-U_FILE_OFFSET_BITS', '-fno-builtin', '-fno-sanitize=all'],
  include_directories: includes,
  dependencies: [dependency('dl'), jansson],
)

# It would fill a buffer of 8 MiB in each of 7,000 runs.
faults_env = {'MALLOC_PERTURB_': '0'}
# Each run deletes its files, which takes forty times as long on a disk that discards blocks.
if import('fs').is_dir('/dev/shm')
  faults_env += {'TMPDIR': '/dev/shm'}
endif

foreach name : ['conversions', 'ops']
  program = executable(
    'test-' + name,
    'sweep.c',
    'test_@0@.c'.format(name),
    # With a sanitizer each run takes five times as long.
    c_args: '-DTRY_LASTING_FAULTS=@0@'.format(get_option('b_sanitize') == 'none' ? 1 : 0),
    include_directories: includes,
    link_whole: faults,
    link_with: [core_fixture, fuzz_support],
    dependencies: [checkpoint_dep, cmocka],
    export_dynamic: true,
  )
  test(
    name,
    program,
    depends: [plugins, test_plugins],
    env: faults_env,
    suite: 'faults',
    timeout: 300,
  )
endforeach

# For tests/cli/test_faults.py.
executable(
  'kbit-with-faults',
  'from_variable.c',
  objects: kbit_command.extract_all_objects(recursive: false),
  include_directories: includes,
  link_whole: faults,
  dependencies: cli_dependencies,
  export_dynamic: true,
)
