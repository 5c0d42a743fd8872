libkbit = shared_library(
  'kbit',
  'base.c',
  'convert.c',
  c_args: ['-DKBIT_BUILDING_CORE'],
  dependencies: [common_dep, threads],
  gnu_symbol_visibility: 'hidden',
  soversion: 1,
  version: '1.0.0',
  install: true,
)

kbit_dep = declare_dependency(link_with: libkbit, include_directories: public_includes)

import('pkgconfig').generate(libkbit, description: 'Low-bit kernels for CPUs and GPUs')
