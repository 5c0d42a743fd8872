jansson = dependency('jansson', version: '>= 2.13')
pcre2 = dependency('libpcre2-8', version: '>= 10.32')

checkpoint_sources = files(
  '../common/struct_size.c',
  'convert/compare.c',
  'convert/conversion.c',
  'convert/dequantize.c',
  'convert/lora.c',
  'convert/pattern.c',
  'convert/quantize.c',
  'convert/row_reader.c',
  'convert/selection.c',
  'convert/side_files.c',
  'convert/transpose.c',
  'destination/output.c',
  'destination/replaceable.c',
  'foreign.c',
  'json/json_text.c',
  'json/text_buffer.c',
  'model/architecture.c',
  'model/device.c',
  'model/model.c',
  'model/stages.c',
  'open.c',
  'os/files_@0@.c'.format(os),
  'os/paths.c',
  'safetensors/folder.c',
  'safetensors/safetensors.c',
  'safetensors/shard_writer.c',
  'schemes/bnb4.c',
  'schemes/bnb8.c',
  'schemes/config.c',
  'schemes/layer.c',
  'schemes/modules.c',
  'schemes/scheme.c',
  'support.c',
)

libkbit_checkpoint = shared_library(
  'kbit-checkpoint',
  checkpoint_sources,
  c_args: ['-DKBIT_BUILDING_CHECKPOINT', '-D_FILE_OFFSET_BITS=64'],
  include_directories: includes,
  dependencies: [kbit_dep, jansson, libm, pcre2, utf8_dep],
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
  link_depends: 'exports.map',
  install_rpath: '$ORIGIN',
  kwargs: versioned_library,
)

checkpoint_dep = declare_dependency(link_with: libkbit_checkpoint, dependencies: kbit_dep)

import('pkgconfig').generate(
  libkbit_checkpoint,
  description: 'safetensors files and bitsandbytes model folders for kbit',
  requires: libkbit,
)
