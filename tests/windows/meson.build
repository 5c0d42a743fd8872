# What the tests in this folder run under Wine, beside the command from the zip.
inner = shared_library('inner', 'inner.c', name_prefix: '')
shared_module(
  'needy',
  '../core/plugins/stub.c',
  name_prefix: '',
  c_args: '-DFAULT_DEPENDENCY',
  include_directories: public_includes,
  link_with: shared_library('helper', 'helper.c', name_prefix: '', link_with: inner),
)
shared_module('dxgi', 'dxgi.c', name_prefix: '')

executable(
  'test-values',
  ['../check/test_values.c', '../check/fixture.c'],
  dependencies: [cmocka, check_dep],
)
executable(
  'test-vectors',
  ['../check/test_vectors.c', '../check/vectors_optimizer.c', '../check/fixture.c'],
  dependencies: [cmocka, check_dep, checkpoint_dep, jansson],
)
