/* 4-bit products with KBIT_EXEC_INT8_ACTIVATIONS. Their tolerance would hide a misplaced value, so
 * these operands are ones that rounding keeps as they are. */
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "tests/backends/cpu_fixture.h"

enum { SHAPES = 60, CODES = 16, GROUP = 256, TOP_CODE = CODES - 1 };

/* Even, so that half a scale also gives whole numbers, but for the top, which such blocks avoid. */
static const float codebook[CODES] = {-126, -90, -64, -44, -30, -16, -6,  0,
                                      4,    14,  28,  42,  60,  82,  100, 127};

typedef struct {
    int64_t m, n, k, block;
    float *x, *absmax, *y;
    uint8_t *codes;
} product;

static int64_t pick(uint64_t *seed, int64_t count) {
    return (int64_t)(test_random(seed) % (uint32_t)count);
}

/* Within a group, activations are 0 or of one magnitude, which differs between groups. */
static void fill_activations(const product *p, uint64_t *seed) {
    for (int64_t row = 0; row < p->m; row++) {
        float magnitude = 0;
        for (int64_t i = 0; i < p->k; i++) {
            if (i % GROUP == 0)
                magnitude = (float)pick(seed, 5);
            p->x[row * p->k + i] = magnitude * (float)(pick(seed, 3) - 1);
        }
    }
}

static void fill_weights(const product *p, uint64_t *seed) {
    static const float scales[] = {1, -1, 0.5F, 0};
    for (int64_t at = 0; at < p->n * p->k; at += 2) {
        float *scale = &p->absmax[at / p->block];
        if (at % p->block == 0)
            *scale = scales[pick(seed, 4)];
        const int64_t choices = *scale == 0.5F ? TOP_CODE : CODES;
        p->codes[at / 2] = (uint8_t)(pick(seed, choices) * CODES + pick(seed, choices));
    }
}

static product random_product(uint64_t *seed) {
    product p = {.m = 1 + pick(seed, pick(seed, 2) ? 18 : 70),
                 .n = 1 + pick(seed, 70),
                 .k = KBIT_BLOCK4_MIN * (1 + pick(seed, pick(seed, 2) ? 12 : 140)),
                 .block = (int64_t)KBIT_BLOCK4_MIN << pick(seed, 6)};
    p.x = malloc((size_t)(p.m * p.k) * sizeof *p.x);
    p.y = malloc((size_t)(p.m * p.n) * sizeof *p.y);
    p.absmax = malloc((size_t)((p.n * p.k + p.block - 1) / p.block) * sizeof *p.absmax);
    p.codes = malloc((size_t)(p.n * p.k / 2));
    fill_activations(&p, seed);
    fill_weights(&p, seed);
    return p;
}

static void release(const product *p) {
    free(p->x);
    free(p->y);
    free(p->absmax);
    free(p->codes);
}

/* Returns whether a kernel for int8 activations ran. */
static bool multiply(kbit_device *device, const product *p, uint32_t flags) {
    const kbit_codebook *book = NULL;
    assert_ok(kbit_codebook_create(device, codebook, CODES, &book));
    const kbit_weight4 *weight =
        KBIT_ARGS(kbit_weight4, .type = KBIT_NF4, .codebook = book, .block_size = (int32_t)p->block,
                  .codes = p->codes, .absmax = p->absmax);
    const kbit_matmul4_args *args =
        KBIT_ARGS(kbit_matmul4_args, .dtype = KBIT_F32, .m = p->m, .n = p->n, .k = p->k, .x = p->x,
                  .weight = weight, .y = p->y);
    const kbit_exec *exec = KBIT_ARGS(kbit_exec, .flags = flags);
    kbit_plan plan = {.struct_size = sizeof plan};
    assert_ok(kbit_matmul4_query(device, args, exec, &plan));
    assert_ok(kbit_matmul4(device, args, exec));
    kbit_codebook_destroy(book);
    return strstr(plan.kernel, "int8");
}

static void assert_exact(const product *p) {
    for (int64_t out = 0; out < p->m * p->n; out++) {
        double sum = 0;
        for (int64_t i = 0; i < p->k; i++) {
            const int64_t at = out % p->n * p->k + i;
            const int code = at % 2 ? p->codes[at / 2] % CODES : p->codes[at / 2] / CODES;
            sum += p->x[out / p->n * p->k + i] * codebook[code] * p->absmax[at / p->block];
        }
        /* The smallest term is 2; the rest is the rounding of f32. */
        if (!(fabs(p->y[out] - sum) < 0.1))
            fail_msg("%d x %d x %d in blocks of %d: y[%d] is %g, not %g", (int)p->m, (int)p->n,
                     (int)p->k, (int)p->block, (int)out, p->y[out], sum);
    }
}

static bool has_int8_kernels(kbit_device *device) {
    const kbit_device_info info = info_of(device);
    return info.tier_count > 1 && strcmp(info.tiers[1], "avx2") == 0;
}

static void multiply_random_products(kbit_device *device) {
    uint64_t seed = 1;
    for (int i = 0; i < SHAPES; i++) {
        const product p = random_product(&seed);
        const bool rounded = multiply(device, &p, KBIT_EXEC_INT8_ACTIVATIONS);
        assert_true(rounded || !has_int8_kernels(device));
        assert_exact(&p);
        assert_false(multiply(device, &p, 0));
        release(&p);
    }
}

static void whole_numbers_are_multiplied_exactly(void **state) {
    (void)state;
    for_each_tier(multiply_random_products);
}

/* Rows are rounded apart, so the first is scaled, and must scale its result and no other. */
static void scale_one_row(kbit_device *device, float factor) {
    uint64_t seed = 2;
    for (int i = 0; i < SHAPES / 6; i++) {
        const product p = random_product(&seed);
        for (int64_t at = 0; at < p.k; at++)
            p.x[at] *= factor;
        multiply(device, &p, KBIT_EXEC_INT8_ACTIVATIONS);
        for (int64_t column = 0; column < p.n; column++)
            assert_int_equal(!isfinite(p.y[column]), !isfinite(factor));
        product rest = p;
        rest.m--;
        rest.x += p.k;
        rest.y += p.n;
        assert_exact(&rest);
        release(&p);
    }
}

static void scale_to_extremes(kbit_device *device) {
    static const float factors[] = {0, 0x1p-140F, 0x1p100F, INFINITY, NAN};
    for (size_t i = 0; i < sizeof factors / sizeof *factors; i++)
        scale_one_row(device, factors[i]);
}

static void an_extreme_row_spoils_no_other(void **state) {
    (void)state;
    for_each_tier(scale_to_extremes);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(whole_numbers_are_multiplied_exactly),
        cmocka_unit_test(an_extreme_row_spoils_no_other),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
