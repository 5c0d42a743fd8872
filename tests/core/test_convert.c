/* kbit_convert gives the bits of the scalar conversions, at any alignment and in any rounding mode.
 */
#include <fenv.h>

#include "common/numerics/scalar.h"
#include "tests/core/fixture.h"

enum { HALVES = 1 << 16, NEIGHBOURS = 8, SINGLES = HALVES * NEIGHBOURS };

static char source[1 + SINGLES * sizeof(float)], result[1 + SINGLES * sizeof(float)];

static uint32_t load(const char *values, kbit_dtype dtype, size_t index) {
    uint16_t half;
    uint32_t single;
    if (dtype == KBIT_F32) {
        memcpy(&single, values + index * sizeof single, sizeof single);
        return single;
    }
    memcpy(&half, values + index * sizeof half, sizeof half);
    return half;
}

static uint32_t expected(uint32_t bits, kbit_dtype from, kbit_dtype to) {
    const float value = from == KBIT_F32   ? f32_from_bits(bits)
                        : from == KBIT_F16 ? f16_to_f32((uint16_t)bits)
                                           : bf16_to_f32((uint16_t)bits);
    if (from == to)
        return bits;
    return to == KBIT_F32   ? f32_bits(value)
           : to == KBIT_F16 ? f32_to_f16(value)
                            : f32_to_bf16(value);
}

static void compare_in_mode(kbit_dtype from, size_t count, int rounding) {
    for (kbit_dtype to = KBIT_F32; to <= KBIT_BF16; to++) {
        memset(result, 1, sizeof result);
        fesetround(rounding);
        const kbit_status status = kbit_convert(result + 1, to, source + 1, from, (int64_t)count);
        fesetround(FE_TONEAREST);
        assert_ok(status);
        for (size_t i = 0; i < count; i++)
            assert_int_equal(load(result + 1, to, i),
                             expected(load(source + 1, from, i), from, to));
        assert_int_equal(result[1 + count * kbit_dtype_size(to)], 1);
    }
}

static void compare(kbit_dtype from, size_t count) {
    static const int modes[] = {FE_TONEAREST, FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO};
    for (size_t i = 0; i < COUNT_OF(modes); i++)
        compare_in_mode(from, count, modes[i]);
}

static void every_16_bit_value(void **state) {
    (void)state;
    for (size_t i = 0; i < HALVES; i++)
        memcpy(source + 1 + i * sizeof(uint16_t), &(uint16_t){(uint16_t)i}, sizeof(uint16_t));
    compare(KBIT_F16, HALVES + 3);
    compare(KBIT_BF16, HALVES + 3);
}

static void f32_values_around_ties(void **state) {
    (void)state;
    static const uint32_t low_bits[NEIGHBOURS - 1] = {0,      0xfff,  0x1000, 0x3000,
                                                      0x8000, 0x8001, 0xf000};
    uint64_t seed = 5;
    for (size_t i = 0; i < SINGLES; i++) {
        const size_t which = i % NEIGHBOURS;
        const uint32_t low =
            which < COUNT_OF(low_bits) ? low_bits[which] : test_random(&seed) >> 16;
        const uint32_t bits = (uint32_t)(i / NEIGHBOURS) << 16 | low;
        memcpy(source + 1 + i * sizeof bits, &bits, sizeof bits);
    }
    compare(KBIT_F32, SINGLES - 1);
}

static void refusals(void **state) {
    (void)state;
    assert_refused(kbit_convert(result, 0, source, KBIT_F32, 1), "dst_dtype is 0");
    assert_refused(kbit_convert(result, KBIT_F16, source, KBIT_F32, -1), "count is -1");
    assert_refused(kbit_convert(result, KBIT_F16, NULL, KBIT_F32, 1), "src is NULL");
    assert_ok(kbit_convert(NULL, KBIT_F16, NULL, KBIT_F32, 0));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_16_bit_value),
        cmocka_unit_test(f32_values_around_ties),
        cmocka_unit_test(refusals),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
