jansson = dependency('jansson', version: '>= 2.11')

checkpoint_sources = files(
  'files_posix.c',
  'folder.c',
  'foreign.c',
  'json_text.c',
  'model.c',
  'modules.c',
  'safetensors.c',
  'support.c',
)

libkbit_checkpoint = shared_library(
  'kbit-checkpoint',
  checkpoint_sources,
  c_args: ['-DKBIT_BUILDING_CHECKPOINT', '-D_FILE_OFFSET_BITS=64'],
  include_directories: includes,
  dependencies: [kbit_dep, jansson, libm],
  gnu_symbol_visibility: 'hidden',
  soversion: 1,
  install: true,
  install_rpath: '$ORIGIN',
)

checkpoint_dep = declare_dependency(link_with: libkbit_checkpoint, dependencies: kbit_dep)
