/* The packed formats and shared inputs, where the CPU plugin promises more than a tolerance. */
#include <math.h>
#include <string.h>

#include "tests/backends/cpu_fixture.h"

enum {
    MOST_ROWS = 40,
    MOST_N = 150,
    MOST_K = 1152,
    MOST_RANK = 20,
    WEIGHTS = MOST_N * MOST_K,
    SHAPES = 40,
    BYTE_CODES = 256,
};

#define PICK(seed, ...)                                                                            \
    (const int64_t[]){                                                                             \
        __VA_ARGS__}[test_random(seed) % (sizeof(int64_t[]){__VA_ARGS__} / sizeof(int64_t))]

/* Every operand is the start of one of these. */
static struct {
    uint8_t codes[WEIGHTS], zero_points[WEIGHTS], scale_codes[WEIGHTS];
    float reals[WEIGHTS];
    uint16_t halves[WEIGHTS];
} data;

static int fill_data(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int i = 0; i < WEIGHTS; i++) {
        data.codes[i] = (uint8_t)test_random(&seed) & 0xfd; /* never a NaN in FP8 */
        data.zero_points[i] = test_random(&seed) % 16;
        data.scale_codes[i] = (uint8_t)(118 + test_random(&seed) % 8);
        data.reals[i] = (float)(test_random(&seed) % 2001) / 1000 - 1;
    }
    return kbit_convert(data.halves, KBIT_BF16, data.reals, KBIT_F32, WEIGHTS);
}

static kbit_weight4 random_weight(uint64_t *seed, int64_t k) {
    kbit_weight4 weight = {.struct_size = sizeof weight, .codes = data.codes};
    weight.type = (kbit_type4)PICK(seed, KBIT_NF4, KBIT_MXFP4, KBIT_INT4, KBIT_INT4, KBIT_INT4,
                                   KBIT_NVFP4, KBIT_FP8, KBIT_INT8);
    weight.row_length = weight.type > KBIT_MXFP4 ? k : 0;
    if (weight.type == KBIT_NF4) {
        weight.block_size = 64;
        weight.absmax = data.reals;
    } else if (weight.type == KBIT_MXFP4 || weight.type == KBIT_NVFP4) {
        weight.block_size = weight.type == KBIT_MXFP4 ? 32 : 16;
        weight.scale_codes = data.scale_codes;
    } else {
        weight.block_size = PICK(seed, 16, 32, 96, 128, k);
        weight.scales = data.halves;
        weight.scale_dtype = KBIT_BF16;
        weight.zero_points = weight.type == KBIT_INT4 && PICK(seed, 0, 1) ? data.zero_points : NULL;
    }
    return weight;
}

static void multiply_together_and_apart(kbit_device *device, uint64_t *seed) {
    static float together[KBIT_MOST_PRODUCTS][MOST_ROWS * MOST_N], apart[MOST_ROWS * MOST_N];
    kbit_weight4 weights[KBIT_MOST_PRODUCTS];
    kbit_matmul4_args each[KBIT_MOST_PRODUCTS];
    const kbit_matmul4_args *products[KBIT_MOST_PRODUCTS];
    const kbit_dtype dtype = (kbit_dtype)PICK(seed, KBIT_F32, KBIT_BF16);
    const void *values = dtype == KBIT_F32 ? (void *)data.reals : data.halves;
    const int64_t m = PICK(seed, 1, 3, 7, MOST_ROWS), k = PICK(seed, 96, 200, MOST_K);
    const uint32_t flags = (uint32_t)PICK(seed, 0, 0, KBIT_EXEC_INT8_ACTIVATIONS);
    for (int i = 0; i < KBIT_MOST_PRODUCTS; i++) {
        const int64_t rank = PICK(seed, 0, 0, MOST_RANK);
        weights[i] = i > 0 && PICK(seed, 0, 1) ? weights[i - 1] : random_weight(seed, k);
        each[i] = (kbit_matmul4_args){.struct_size = sizeof *each,
                                      .dtype = dtype,
                                      .m = m,
                                      .n = PICK(seed, 5, 48, MOST_N),
                                      .k = k,
                                      .x = values,
                                      .weight = &weights[i],
                                      .y = together[i],
                                      .rank = rank,
                                      .low = rank ? values : NULL,
                                      .up = rank ? values : NULL};
        products[i] = &each[i];
    }
    assert_ok(kbit_matmul4_multi(
        device,
        KBIT_ARGS(kbit_matmul4_multi_args, .count = KBIT_MOST_PRODUCTS, .products = products),
        KBIT_ARGS(kbit_exec, .num_threads = 3, .flags = flags)));
    for (int i = 0; i < KBIT_MOST_PRODUCTS; i++) {
        each[i].y = apart;
        assert_ok(
            kbit_matmul4(device, &each[i], KBIT_ARGS(kbit_exec, .num_threads = 1, .flags = flags)));
        assert_memory_equal(together[i], apart, (size_t)(m * each[i].n) * kbit_dtype_size(dtype));
    }
}

static void multiply_random_sets(kbit_device *device) {
    uint64_t seed = 2;
    for (int i = 0; i < SHAPES; i++)
        multiply_together_and_apart(device, &seed);
}

static void a_shared_input_and_threads_change_no_bit(void **state) {
    (void)state;
    for_each_tier(multiply_random_sets);
}

/* Every scale code, and then as many again so that vectors decode all of the first. */
static void decode_every_scale(kbit_device *device, kbit_type4 type, const float *factor) {
    enum { BLOCKS = 2 * BYTE_CODES, ONES = 0x22 };
    static uint8_t codes[BLOCKS * 32 / 2], scale_codes[BLOCKS];
    static float values[BLOCKS * 32];
    const int64_t size = type == KBIT_MXFP4 ? 32 : 16;
    const float *scales =
        kbit_codebook_values(type == KBIT_MXFP4 ? KBIT_CODEBOOK_E8M0 : KBIT_CODEBOOK_E4M3, NULL);
    memset(codes, ONES, sizeof codes);
    for (int i = 0; i < BLOCKS; i++)
        scale_codes[i] = (uint8_t)i;
    const kbit_weight4 *weight = KBIT_ARGS(
        kbit_weight4, .type = type, .block_size = size, .codes = codes, .scale_codes = scale_codes,
        .row_length = type == KBIT_MXFP4 ? 0 : BLOCKS * size, .factors = factor);
    assert_ok(
        kbit_dequantize4(device,
                         KBIT_ARGS(kbit_dequantize4_args, .dtype = KBIT_F32, .count = BLOCKS * size,
                                   .weight = weight, .output = values),
                         NULL));
    for (int64_t i = 0; i < BLOCKS * size; i++) {
        const float expected = scales[scale_codes[i / size]] * (factor ? *factor : 1);
        if (isnan(expected))
            assert_true(isnan(values[i]));
        else
            assert_memory_equal(&values[i], &expected, sizeof expected);
    }
}

static void decode_scales(kbit_device *device) {
    static const float factors[] = {0.3F, 0x1.8p-135F, 0x1.8p125F};
    decode_every_scale(device, KBIT_MXFP4, NULL);
    for (size_t i = 0; i < sizeof factors / sizeof *factors; i++)
        decode_every_scale(device, KBIT_NVFP4, &factors[i]);
}

static void every_scale_code_is_its_tables_entry(void **state) {
    (void)state;
    for_each_tier(decode_scales);
}

enum { LONG_K = 100 * 64, LONG_N = 22, SPOILT_ROW = 5 };

/* Against the decoded weights. A NaN among them must reach its own column and no other. */
static void multiply_long_rows(kbit_device *device, const kbit_weight4 *weight, int64_t m,
                               int64_t k) {
    static float x[WEIGHTS], decoded[WEIGHTS], y[MOST_ROWS * LONG_N];
    uint16_t halves[MOST_ROWS * LONG_N];
    assert_ok(kbit_dequantize4(device,
                               KBIT_ARGS(kbit_dequantize4_args, .dtype = KBIT_F32,
                                         .count = LONG_N * k, .weight = weight, .output = decoded),
                               NULL));
    assert_ok(kbit_matmul4(device,
                           KBIT_ARGS(kbit_matmul4_args, .dtype = KBIT_BF16, .m = m, .n = LONG_N,
                                     .k = k, .x = data.halves, .weight = weight, .y = halves),
                           NULL));
    assert_ok(kbit_convert(x, KBIT_F32, data.halves, KBIT_BF16, m * k));
    assert_ok(kbit_convert(y, KBIT_F32, halves, KBIT_BF16, m * LONG_N));
    double errors = 0, squares = 0;
    for (int64_t at = 0; at < m * LONG_N; at++) {
        double sum = 0;
        for (int64_t i = 0; i < k; i++)
            sum += (double)x[at / LONG_N * k + i] * decoded[at % LONG_N * k + i];
        assert_int_equal(!isnan(y[at]), !isnan(sum));
        errors += isnan(sum) ? 0 : pow(y[at] - sum, 2);
        squares += isnan(sum) ? 0 : sum * sum;
    }
    if (!(sqrt(errors / squares) <= 4e-3))
        fail_msg("type %d, %d x %d is off by %g", (int)weight->type, (int)m, (int)k,
                 sqrt(errors / squares));
}

static void multiply_each_kind_of_scale(kbit_device *device, int64_t m, int64_t k) {
    static uint8_t bytes[WEIGHTS];
    static float reals[WEIGHTS];
    memcpy(bytes, data.scale_codes, sizeof bytes);
    memcpy(reals, data.reals, sizeof reals);
    bytes[SPOILT_ROW * k / 16] = bytes[SPOILT_ROW * k / 32] = UINT8_MAX;
    reals[SPOILT_ROW * k / 32] = NAN;
    kbit_weight4 weights[] = {
        {.type = KBIT_NF4, .block_size = 64, .scale_codes = data.codes, .nested_absmax = reals},
        {.type = KBIT_MXFP4, .block_size = 32, .scale_codes = bytes},
        {.type = KBIT_NVFP4,
         .block_size = 16,
         .row_length = k,
         .scale_codes = bytes,
         .factors = reals,
         .factor_per_row = 1},
        {.type = KBIT_INT4,
         .block_size = 32,
         .row_length = k,
         .scales = reals,
         .scale_dtype = KBIT_F32,
         .zero_points = data.zero_points},
    };
    for (size_t i = 0; i < sizeof weights / sizeof *weights; i++) {
        weights[i].struct_size = sizeof *weights;
        weights[i].codes = data.codes;
        multiply_long_rows(device, &weights[i], m, k);
    }
}

/* Kernels take several rows of weights at once, and each row's scales a run at a time. */
static void multiply_few_long_rows(kbit_device *device) {
    for (int64_t k = LONG_K; k <= LONG_K + 32; k += 32) {
        multiply_each_kind_of_scale(device, 1, k);
        multiply_each_kind_of_scale(device, 5, k);
    }
}

static void a_scale_reaches_its_own_block_alone(void **state) {
    (void)state;
    for_each_tier(multiply_few_long_rows);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_shared_input_and_threads_change_no_bit),
        cmocka_unit_test(every_scale_code_is_its_tables_entry),
        cmocka_unit_test(a_scale_reaches_its_own_block_alone),
    };
    return cmocka_run_group_tests(tests, fill_data, NULL);
}
