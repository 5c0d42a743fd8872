jansson = dependency('jansson', version: '>= 2.13')
# Windows has no <regex.h>; TRE brings one.
regex = windows ? dependency('tre') : []

checkpoint_sources = files(
  'architecture.c',
  'compare.c',
  'config.c',
  'conversion.c',
  'dequantize.c',
  'device.c',
  'files_@0@.c'.format(os),
  'folder.c',
  'foreign.c',
  'json_load.c',
  'json_text.c',
  'layer.c',
  'lora.c',
  'model.c',
  'modules.c',
  'output.c',
  'paths.c',
  'pattern.c',
  'quantize.c',
  'row_reader.c',
  'safetensors.c',
  'selection.c',
  'shard_writer.c',
  'side_files.c',
  'support.c',
  'text_buffer.c',
  'transpose.c',
)

libkbit_checkpoint = shared_library(
  'kbit-checkpoint',
  checkpoint_sources,
  c_args: ['-DKBIT_BUILDING_CHECKPOINT', '-D_FILE_OFFSET_BITS=64'],
  include_directories: includes,
  dependencies: [kbit_dep, jansson, libm, regex, utf8_dep],
  link_args: version_script,
  install_rpath: '$ORIGIN',
  kwargs: versioned_library,
)

checkpoint_dep = declare_dependency(link_with: libkbit_checkpoint, dependencies: kbit_dep)

import('pkgconfig').generate(
  libkbit_checkpoint,
  description: 'safetensors files and bitsandbytes model folders for kbit',
  requires: libkbit,
)
