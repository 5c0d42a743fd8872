test(
  'arithmetic',
  executable('test-arithmetic', 'test_arithmetic.c', dependencies: [cmocka, common_dep]),
  suite: 'common',
)
test(
  'integer-f64',
  executable('test-integer-f64', 'test_integer_f64.c', dependencies: [cmocka, common_dep]),
  suite: 'common',
)
