core_sources = files(
  'runtime/adopt.c',
  'base.c',
  'runtime/codebook.c',
  'ops/compose.c',
  'runtime/context.c',
  'convert.c',
  'ops/describe_blockwise.c',
  'ops/describe_int8.c',
  'ops/describe_matmul.c',
  'ops/describe_optimizer.c',
  'runtime/device.c',
  'plugins/discovery.c',
  'ops/describe_weight.c',
  'ops/dispatch.c',
  'ops/low_rank.c',
  'ops/multi.c',
  'gpus/gpus.c',
  'gpus/survey_@0@.c'.format(system_name),
  'runtime/host_runtime.c',
  'plugins/loader.c',
  'os/loader_@0@.c'.format(os),
  'runtime/log.c',
  'runtime/memory.c',
  'ops/native.c',
  'os/os_@0@.c'.format(os),
  'plugins/plugins.c',
  'ops/request.c',
  'plugins/selection.c',
  'runtime/settings.c',
  'ops/staging.c',
  'runtime/stream.c',
  '../common/struct_size.c',
  'text.c',
  windows ? 'os/pe_check.c' : 'os/elf_check.c',
)

# libltdl has no pkg-config file. It is LGPL, so it is linked as a shared library.
ltdl = cc.find_library('ltdl', has_headers: 'ltdl.h')

# Both libraries have the ABI's major version in their SONAME, and export only kbit_ symbols.
versioned_library = {
  'gnu_symbol_visibility': 'hidden',
  'soversion': 1,
  # A wheel cannot hold links, so there the file has the name that programs ask for.
  'version': get_option('python') ? '1' : '1.0.0',
  'install': true,
}

elf_link_args = [
  '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
  '-Wl,-Bsymbolic-functions',
  # libltdl keeps pointers to the loader in this library.
  '-Wl,-z,nodelete',
  # A wheel has its copy of libltdl beside this library.
  get_option('python') ? ['-Wl,-rpath,$ORIGIN'] : [],
]

libkbit = shared_library(
  'kbit',
  core_sources,
  c_args: ['-DKBIT_BUILDING_CORE', '-fno-semantic-interposition'],
  dependencies: [common_dep, threads, ltdl, libdl],
  link_args: windows ? [] : elf_link_args,
  link_depends: 'exports.map',
  kwargs: versioned_library,
)

kbit_dep = declare_dependency(link_with: libkbit, include_directories: public_includes)

import('pkgconfig').generate(
  libkbit,
  description: 'Low-bit kernels for CPUs and GPUs',
  variables: {'plugindir': '${prefix}' / plugin_dir},
)
