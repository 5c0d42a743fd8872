/* The bias correction without f64 has the bits of the one with it. */
#include "common/numerics/integer_f64.h"
#include "common/numerics/optimizer_rule.h"
#include "tests/unit.h"

enum { DRAWS = 100000 };

static uint64_t bits_of(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Near 0, near 1, and with few bits so that ties occur. */
static double draw_fraction(uint64_t *random) {
    const uint64_t digits = (uint64_t)test_random(random) << 21 ^ test_random(random);
    const double fraction = ldexp((double)(digits >> test_random(random) % 32 | 1U), -53);
    const uint32_t shape = test_random(random) % 3;
    return shape == 0 ? fraction : shape == 1 ? 1 - fraction : ldexp(fraction, -20) + 0x1p-54;
}

static void each_operation_rounds_as_f64_does(void **state) {
    (void)state;
    uint64_t random = 1;
    for (int i = 0; i < DRAWS; i++) {
        const double a = draw_fraction(&random);
        const double b = draw_fraction(&random);
        assert_int_equal(f64_multiply(bits_of(a), bits_of(b)), bits_of(a * b));
        assert_int_equal(f64_complement(bits_of(a)), bits_of(1 - a));
        assert_int_equal(f64_reciprocal(bits_of(a)), bits_of(1 / a));
        assert_int_equal(f32_bits(f64_to_f32(bits_of(1 / a))), f32_bits((float)(1 / a)));
    }
}

static void assert_same_correction(double beta, int64_t step) {
    assert_int_equal(f32_bits(bias_correction_of_bits(bits_of(beta), step)),
                     f32_bits(bias_correction(beta, step)));
}

static void the_correction_has_the_same_bits(void **state) {
    (void)state;
    static const double betas[] = {0, -0.0, 0x1p-1074, 0x1p-54, 0.5, 0.9, 0.999, 1 - 0x1p-53};
    for (size_t i = 0; i < sizeof betas / sizeof *betas; i++) {
        for (int64_t step = 1; step < 2000; step++)
            assert_same_correction(betas[i], step);
        assert_same_correction(betas[i], INT64_MAX);
    }
    uint64_t random = 2;
    for (int i = 0; i < DRAWS; i++) {
        const double beta = draw_fraction(&random);
        assert_same_correction(beta, 1 + (int64_t)(test_random(&random) >> i % 32));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_operation_rounds_as_f64_does),
                                       cmocka_unit_test(the_correction_has_the_same_bits)};
    return cmocka_run_group_tests_name("integer f64", tests, NULL, NULL);
}
