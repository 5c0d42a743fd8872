executable(
  'exact-bits',
  'exact_bits.c',
  include_directories: includes,
  dependencies: [cmocka, kbit_dep, libm],
)
