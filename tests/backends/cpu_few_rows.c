/* Products of a few f16 or bf16 rows, which x86 multiplies in fixed point. Each input here would
 * lose accuracy that way, unless the kernel declines it. */
#include <math.h>
#include <string.h>

#include "tests/backends/cpu_fixture.h"

enum {
    M = 7,
    N = 48,
    K = 544,
    BLOCK = 32,
    CODES = 16,
    ZERO_CODE = 7,
    ODD_ROW = 5,
    ODD_COLUMN = 77
};

typedef struct {
    kbit_dtype dtype;
    const float *codebook;
    uint8_t codes[N][K];
    float x[M][K], y[M][N];
} product;

static float uniform(uint64_t *seed) {
    return (float)(test_random(seed) % 65536) / 32768 - 1;
}

static product *random_product(kbit_dtype dtype, float size) {
    static product p;
    uint64_t seed = 1;
    p.dtype = dtype;
    p.codebook = kbit_codebook_values(KBIT_CODEBOOK_NF4, NULL);
    for (int i = 0; i < K; i++) {
        for (int row = 0; row < N; row++)
            p.codes[row][i] = i == ODD_COLUMN ? ZERO_CODE : test_random(&seed) % CODES;
        for (int row = 0; row < M; row++)
            p.x[row][i] = size * uniform(&seed);
    }
    return &p;
}

/* Also rounds x to the dtype. */
static void multiply(kbit_device *device, product *p) {
    static uint8_t packed[N][K / 2];
    static float absmax[N * K / BLOCK];
    uint16_t x[M][K], y[M][N];
    for (int row = 0; row < N; row++)
        for (int i = 0; i < K; i += 2)
            packed[row][i / 2] = (uint8_t)(p->codes[row][i] * CODES + p->codes[row][i + 1]);
    for (int i = 0; i < N * K / BLOCK; i++)
        absmax[i] = 1;
    const kbit_codebook *book = NULL;
    assert_ok(kbit_codebook_create(device, p->codebook, CODES, &book));
    const kbit_weight4 *weight =
        KBIT_ARGS(kbit_weight4, .type = KBIT_NF4, .codebook = book, .block_size = BLOCK,
                  .codes = packed[0], .absmax = absmax);
    assert_ok(kbit_convert(x, p->dtype, p->x, KBIT_F32, (int64_t)M * K));
    assert_ok(kbit_convert(p->x, KBIT_F32, x, p->dtype, (int64_t)M * K));
    assert_ok(kbit_matmul4(device,
                           KBIT_ARGS(kbit_matmul4_args, .dtype = p->dtype, .m = M, .n = N, .k = K,
                                     .x = x, .weight = weight, .y = y),
                           NULL));
    assert_ok(kbit_convert(p->y, KBIT_F32, y, p->dtype, (int64_t)M * N));
    kbit_codebook_destroy(book);
}

static void assert_within_tolerance(const product *p) {
    const double tolerance = p->dtype == KBIT_BF16 ? 4e-3 : 6e-4;
    for (int row = 0; row < M; row++) {
        double errors = 0, squares = 0;
        for (int column = 0; column < N; column++) {
            double sum = 0;
            for (int i = 0; i < K; i++)
                sum += (double)p->x[row][i] * p->codebook[p->codes[column][i]];
            errors += pow(p->y[row][column] - sum, 2);
            squares += sum * sum;
        }
        if (!(sqrt(errors) <= tolerance * sqrt(squares)))
            fail_msg("row %d in dtype %d is off by %g", row, (int)p->dtype, sqrt(errors / squares));
    }
}

/* Its weights are zero, so the result holds only the values beside it. */
static void grow_an_outlier(kbit_device *device) {
    for (kbit_dtype dtype = KBIT_F16; dtype <= KBIT_BF16; dtype++) {
        for (int exponent = -8; exponent <= 15; exponent++) {
            product *p = random_product(dtype, 0x1p-8F);
            p->x[ODD_ROW][ODD_COLUMN] = ldexpf(1, exponent);
            multiply(device, p);
            assert_within_tolerance(p);
        }
    }
}

static void an_outlier_costs_its_neighbours_no_accuracy(void **state) {
    (void)state;
    for_each_tier(grow_an_outlier);
}

static void multiply_every_size(kbit_device *device) {
    for (int exponent = -100; exponent <= 120; exponent += 10) {
        product *p = random_product(KBIT_BF16, ldexpf(1, exponent));
        multiply(device, p);
        assert_within_tolerance(p);
    }
}

static void bf16_keeps_its_range(void **state) {
    (void)state;
    for_each_tier(multiply_every_size);
}

static void spoil_one_row(kbit_device *device, kbit_dtype dtype, float value) {
    float usual[M][N];
    product *p = random_product(dtype, 1);
    multiply(device, p);
    memcpy(usual, p->y, sizeof usual);
    p->x[ODD_ROW][0] = value;
    multiply(device, p);
    for (int column = 0; column < N; column++) {
        const float term = value * p->codebook[p->codes[column][0]];
        const float found = p->y[ODD_ROW][column];
        assert_true(isnan(term) ? isnan(found) : found == term);
    }
    memcpy(p->y[ODD_ROW], usual[ODD_ROW], sizeof *usual);
    assert_memory_equal(p->y, usual, sizeof usual);
}

static void spoil_rows(kbit_device *device) {
    for (kbit_dtype dtype = KBIT_F16; dtype <= KBIT_BF16; dtype++) {
        spoil_one_row(device, dtype, -INFINITY);
        spoil_one_row(device, dtype, NAN);
    }
}

static void an_infinity_or_a_nan_reaches_its_own_row_alone(void **state) {
    (void)state;
    for_each_tier(spoil_rows);
}

static void use_only_small_codes(kbit_device *device) {
    float codebook[CODES];
    for (int code = 0; code < CODES; code++)
        codebook[code] = code == CODES - 1 ? 1 : (float)(code - ZERO_CODE) * 3e-4F;
    for (kbit_dtype dtype = KBIT_F16; dtype <= KBIT_BF16; dtype++) {
        product *p = random_product(dtype, 1);
        p->codebook = codebook;
        for (int row = 0; row < N; row++)
            for (int i = 0; i < K; i++)
                p->codes[row][i] %= CODES - 1;
        multiply(device, p);
        assert_within_tolerance(p);
    }
}

static void a_codebook_of_wide_range_keeps_its_small_values(void **state) {
    (void)state;
    for_each_tier(use_only_small_codes);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_outlier_costs_its_neighbours_no_accuracy),
        cmocka_unit_test(bf16_keeps_its_range),
        cmocka_unit_test(an_infinity_or_a_nan_reaches_its_own_row_alone),
        cmocka_unit_test(a_codebook_of_wide_range_keeps_its_small_values),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
