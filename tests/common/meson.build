test(
  'arithmetic',
  executable('test-arithmetic', 'test_arithmetic.c', dependencies: [cmocka, common_dep]),
  suite: 'common',
)
