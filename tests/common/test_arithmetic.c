#include "tests/unit.h"

#include "common/numerics/blockwise.h"
#include "common/numerics/code_table.h"
#include "common/numerics/codebooks.h"
#include "common/numerics/formats.h"
#include "common/numerics/optimizer_rule.h"

static void f16_round_trips_and_ties_go_to_even(void **unused) {
    (void)unused;
    for (uint16_t half = 0; half < 0x7bff; half++) {
        const float middle = (f16_to_f32(half) + f16_to_f32(half + 1)) / 2;
        assert_int_equal(f32_to_f16(-f16_to_f32(half)), half | 0x8000);
        assert_int_equal(f32_to_f16(middle), half + half % 2);
        assert_int_equal(f32_to_f16(nextafterf(middle, 0)), half);
        assert_int_equal(f32_to_f16(nextafterf(middle, INFINITY)), half + 1);
    }
    assert_true(f16_to_f32(0x3c00) == 1.0F && f16_to_f32(1) == 0x1p-24F);
    assert_int_equal(f32_to_f16(65520.0F), 0x7c00);
    assert_true(isnan(f16_to_f32(f32_to_f16(NAN))));
}

static void assert_buckets_match_bisection(const float *values) {
    static code_table table;
    code_table_build(&table, values, 256, true);
    assert_int_not_equal(table.search.bucket_count, 0);
    uint64_t seed = 1;
    for (uint32_t i = 0; i < 400000; i++) {
        /* First the neighbours of each threshold, then any value in [-1, 1]. */
        uint32_t bits = f32_bits(table.thresholds[i / 5 % 255]) + i % 5 - 2;
        if (i >= 5 * 255)
            bits = (f32_bits(1.0F) + 1 - test_random(&seed) % (30U << 23)) | i << 31;
        const float value = i % 1000 == 999 ? -0.0F : f32_from_bits(bits);
        assert_int_equal(code_by_bucket(table.search, table.buckets, value),
                         code_by_bisection(table.thresholds, value));
    }
}

static void buckets_find_the_same_code_as_bisection(void **unused) {
    (void)unused;
    float linear[256];
    for (int i = 0; i < 256; i++)
        linear[i] = (float)(i - 128) / 128;
    assert_buckets_match_bisection(dynamic_signed_values);
    assert_buckets_match_bisection(dynamic_unsigned_values);
    assert_buckets_match_bisection(linear);
}

static void the_mean_of_absmax_is_correctly_rounded(void **unused) {
    (void)unused;
    uint64_t seed = 2;
    for (int round = 0; round < 20000; round++) {
        /* Within 20 exponents, so that the f64 sum is exact. */
        const uint32_t lowest = round % 4 ? test_random(&seed) % (235U << 23) : 0;
        const uint32_t spread = 1 + (test_random(&seed) % (20U << 23) >> round % 28);
        const int count = 1 + round % 37;
        absmax_sum sum = {{0}, 0};
        double expected = 0;
        for (int i = 0; i < count; i++) {
            const float value = f32_from_bits(lowest + test_random(&seed) % spread);
            absmax_sum_add(&sum, value);
            expected += value;
        }
        absmax_sum_add(&sum, NAN);
        assert_int_equal(f32_bits(absmax_sum_take_mean(&sum)), f32_bits((float)(expected / count)));
    }
}

static void random_rounding_has_no_bias(void **unused) {
    (void)unused;
    enum { DRAWS = 100000 };
    const uint32_t key = rounding_key(7, 1, 0);
    double bf16 = 0;
    double f16 = 0;
    double subnormal = 0;
    for (int i = 0; i < DRAWS; i++) {
        bf16 += round_randomly_to_bf16(1 + 0x1p-9F, rounding_noise(key, i)) == 1.0F;
        f16 += round_randomly_to_f16(-1 - 0x1p-12F, rounding_noise(key, i)) == -1.0F;
        subnormal += round_randomly_to_f16(0x1.4p-24F, rounding_noise(key, i)) == 0x1p-24F;
    }
    assert_true(fabs(bf16 / DRAWS - 0.75) < 0.005);
    assert_true(fabs(f16 / DRAWS - 0.75) < 0.005);
    assert_true(fabs(subnormal / DRAWS - 0.75) < 0.005);
}

static void nf4_thresholds_are_the_midpoints(void **unused) {
    (void)unused;
    const encoder4 *encoder = format_of(KBIT_NF4)->encoder;
    for (int i = 0; i + 1 < CODES4; i++)
        assert_true(encoder->thresholds[i] == (nf4_values[i] + nf4_values[i + 1]) * 0.5F);
}

static void a_weight_has_only_the_traits_that_it_uses(void **unused) {
    (void)unused;
    kbit_weight4 weight = {
        .type = KBIT_INT4, .block_size = 128, .row_length = 256, .scale_dtype = KBIT_F32};
    assert_int_equal(weight_traits(&weight), TRAIT_LOW_NIBBLE_FIRST);
    weight.row_length = 192;
    weight.scale_dtype = KBIT_F16;
    weight.zero_points = (const uint8_t *)"";
    assert_int_equal(weight_traits(&weight), format_of(KBIT_INT4)->traits);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(f16_round_trips_and_ties_go_to_even),
        cmocka_unit_test(buckets_find_the_same_code_as_bisection),
        cmocka_unit_test(the_mean_of_absmax_is_correctly_rounded),
        cmocka_unit_test(nf4_thresholds_are_the_midpoints),
        cmocka_unit_test(a_weight_has_only_the_traits_that_it_uses),
        cmocka_unit_test(random_rounding_has_no_bias),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
