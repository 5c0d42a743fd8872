jansson = dependency('jansson', version: '>= 2.13')
# Windows has no <regex.h>; TRE brings one.
regex = windows ? dependency('tre') : []

checkpoint_sources = files(
  'model/architecture.c',
  'convert/compare.c',
  'schemes/config.c',
  'convert/conversion.c',
  'convert/dequantize.c',
  'model/device.c',
  'os/files_@0@.c'.format(os),
  'safetensors/folder.c',
  'foreign.c',
  'json/json_load.c',
  'json/json_text.c',
  'schemes/layer.c',
  'convert/lora.c',
  'model/model.c',
  'schemes/modules.c',
  'safetensors/output.c',
  'os/paths.c',
  'convert/pattern.c',
  'convert/quantize.c',
  'convert/row_reader.c',
  'safetensors/safetensors.c',
  'convert/selection.c',
  'safetensors/shard_writer.c',
  'convert/side_files.c',
  'support.c',
  'json/text_buffer.c',
  'convert/transpose.c',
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
