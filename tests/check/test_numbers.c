/* The harness's own conversions agree with the library's, which were written apart from them. */
#include <math.h>

#include "check/numbers.h"
#include "kbit/blockwise.h"
#include "tests/unit.h"

static void assert_same(double got, double want) {
    assert_true(isnan(want) ? isnan(got) : got == want && !signbit(got) == !signbit(want));
}

static void assert_rounds_alike(kbit_dtype dtype, float value) {
    uint16_t narrow;
    assert_int_equal(kbit_convert(&narrow, dtype, &value, KBIT_F32, 1), KBIT_OK);
    assert_same(element_round((element_type)dtype, value),
                element_load((element_type)dtype, &narrow));
}

static void every_value_and_tie_converts_alike(void **state) {
    (void)state;
    for (kbit_dtype dtype = KBIT_F16; dtype <= KBIT_BF16; dtype++) {
        for (uint32_t bits = 0; bits <= UINT16_MAX; bits++) {
            const uint16_t narrow = (uint16_t)bits;
            float wide;
            assert_int_equal(kbit_convert(&wide, KBIT_F32, &narrow, dtype, 1), KBIT_OK);
            assert_same(element_load((element_type)dtype, &narrow), wide);
            assert_rounds_alike(dtype, wide);
            const float tie =
                wide + copysignf((float)element_spacing((element_type)dtype, wide) / 2, wide);
            assert_rounds_alike(dtype, tie);
            assert_rounds_alike(dtype, nextafterf(tie, INFINITY));
            assert_rounds_alike(dtype, nextafterf(tie, -INFINITY));
        }
    }
}

static void the_codebooks_have_the_values_of_their_bit_fields(void **state) {
    (void)state;
    int32_t size;
    const float *e4m3 = kbit_codebook_values(KBIT_CODEBOOK_E4M3, &size);
    assert_int_equal(size, 256);
    assert_true(e4m3[1] == 0x1p-9F && e4m3[0x38] == 1 && e4m3[0xfe] == -448 && isnan(e4m3[0x7f]));
    for (int code = 0; code < 256; code++) {
        assert_same(e4m3[code], e4m3_value(code));
        assert_same(kbit_codebook_values(KBIT_CODEBOOK_INT8, &size)[code], code - 128);
    }
    assert_int_equal(size, 256);
    for (int code = 0; code < 16; code++) {
        assert_same(kbit_codebook_values(KBIT_CODEBOOK_E2M1, NULL)[code], e2m1_value(code));
        assert_same(kbit_codebook_values(KBIT_CODEBOOK_INT4, &size)[code], code - 8);
    }
    assert_int_equal(size, 16);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_value_and_tie_converts_alike),
        cmocka_unit_test(the_codebooks_have_the_values_of_their_bit_fields)};
    return cmocka_run_group_tests_name("numbers", tests, NULL, NULL);
}
