if host_machine.system() != 'linux'
  subdir_done()
endif

fuzz_support = static_library(
  'fuzz-support',
  '../../core/os/pe_check.c',
  'examine.c',
  'model.c',
  'target.c',
  objects: [
    kbit_command.extract_all_objects(recursive: false),
    libkbit.extract_objects('os/elf_check.c'),
  ],
  include_directories: includes,
  dependencies: cli_dependencies,
)

# scripts/fuzz sets up a build with this flag.
with_libfuzzer = get_option('c_args').contains('-fsanitize=fuzzer-no-link')

targets = [
  'adapter',
  'elf',
  'index',
  'packed',
  'pe',
  'quant_state',
  'safetensors',
  'sysfs',
  'variables',
]

foreach name : targets
  program = executable(
    'fuzz-' + name,
    name + '.c',
    with_libfuzzer ? [] : 'replay.c',
    include_directories: includes,
    # The command's objects hold a main too; the first, which is the target's, stands.
    link_args: ['-Wl,--allow-multiple-definition', with_libfuzzer ? '-fsanitize=fuzzer' : []],
    link_with: fuzz_support,
    dependencies: [cli_dependencies, cmocka],
  )
  if not with_libfuzzer
    corpus = meson.current_source_dir() / 'corpus' / name
    test(name, program, args: corpus, depends: plugins, suite: 'fuzz')
  endif
endforeach
