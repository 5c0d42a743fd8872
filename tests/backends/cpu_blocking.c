/* Products too large for one block, one pass or one packing of the activations. Their values are
 * small whole numbers, so the sums are exact in any order. */
#include <stdlib.h>

#include "tests/backends/cpu_fixture.h"

enum { SCRATCH_LIMIT = 64 << 20, SAMPLED_COLUMNS = 3 };

typedef struct {
    int64_t m, n, k;
} shape;

static int8_t *random_signs(int64_t count, uint64_t seed) {
    int8_t *values = malloc((size_t)count);
    assert_non_null(values);
    for (int64_t i = 0; i < count; i++)
        values[i] = (int8_t)((int)(test_random(&seed) % 3) - 1);
    return values;
}

static void *as_dtype(const int8_t *signs, int64_t count, kbit_dtype dtype) {
    float *wide = malloc((size_t)count * sizeof *wide);
    void *values = malloc((size_t)count * kbit_dtype_size(dtype));
    assert_non_null(wide);
    for (int64_t i = 0; i < count; i++)
        wide[i] = signs[i];
    assert_ok(kbit_convert(values, dtype, wide, KBIT_F32, count));
    free(wide);
    return values;
}

static int32_t dot(const int8_t *x, const int8_t *w, int64_t count) {
    int32_t sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += x[i] * w[i];
    return sum;
}

static void multiply_exactly(kbit_device *device, kbit_dtype dtype, shape size) {
    int8_t *x = random_signs(size.m * size.k, 1);
    int8_t *w = random_signs(size.n * size.k, 2);
    void *real_x = as_dtype(x, size.m * size.k, dtype);
    void *real_w = as_dtype(w, size.n * size.k, dtype);
    const size_t bytes = kbit_dtype_size(dtype);
    char *y = calloc((size_t)(size.m * size.n), bytes);
    assert_ok(kbit_matmul(device,
                          KBIT_ARGS(kbit_matmul_args, .dtype = dtype, .m = size.m, .n = size.n,
                                    .k = size.k, .x = real_x, .w = real_w, .y = y),
                          KBIT_ARGS(kbit_exec, .num_threads = 2)));
    for (int64_t row = 0; row < size.m; row++) {
        for (int64_t i = 0; i < SAMPLED_COLUMNS; i++) {
            const int64_t column = (row * SAMPLED_COLUMNS + i) % size.n;
            const float sum = (float)dot(x + row * size.k, w + column * size.k, size.k);
            char expected[sizeof sum];
            assert_ok(kbit_convert(expected, dtype, &sum, KBIT_F32, 1));
            assert_memory_equal(y + (row * size.n + column) * bytes, expected, bytes);
        }
    }
    free(x);
    free(w);
    free(real_x);
    free(real_w);
    free(y);
}

static void multiply_large_shapes(kbit_device *device) {
    static const shape wide_blocks = {530, 200, 2100};
    static const shape several_passes = {33000, 3, 20};
    static const shape too_deep = {2, 2, (1 << 20) + 77};
    for (kbit_dtype dtype = KBIT_F32; dtype <= KBIT_BF16; dtype++) {
        multiply_exactly(device, dtype, wide_blocks);
        multiply_exactly(device, dtype, several_passes);
        multiply_exactly(device, dtype, too_deep);
    }
}

static void large_products_are_exact(void **state) {
    (void)state;
    for_each_tier(multiply_large_shapes);
}

/* The operands are never read, so they can be the same small buffer. */
static size_t scratch_for(kbit_device *device, kbit_dtype dtype, shape size, int32_t threads,
                          int backward, uint32_t flags) {
    static float operand[1];
    const kbit_exec *exec = KBIT_ARGS(kbit_exec, .num_threads = threads, .flags = flags);
    const kbit_weight4 *weight = KBIT_ARGS(kbit_weight4, .type = KBIT_NF4, .block_size = 32,
                                           .codes = (uint8_t *)operand, .absmax = operand);
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): far from the inputs, which it may not overlap */
    void *result = (void *)(UINTPTR_MAX / 2 + 1);
    kbit_plan plan = {.struct_size = sizeof plan};
    if (backward)
        assert_ok(kbit_matmul4_backward_query(
            device,
            KBIT_ARGS(kbit_matmul4_backward_args, .dtype = dtype, .m = size.m, .n = size.n,
                      .k = size.k, .dy = operand, .weight = weight, .dx = result),
            exec, &plan));
    else
        assert_ok(kbit_matmul4_query(device,
                                     KBIT_ARGS(kbit_matmul4_args, .dtype = dtype, .m = size.m,
                                               .n = size.n, .k = size.k, .x = operand,
                                               .weight = weight, .y = result),
                                     exec, &plan));
    return plan.workspace_bytes;
}

static int64_t random_size(uint64_t *seed, uint32_t most_bits) {
    const int64_t power = (int64_t)1 << test_random(seed) % most_bits;
    return test_random(seed) % 2 ? power : power + test_random(seed) % power;
}

static void plan_random_shapes(kbit_device *device) {
    uint64_t seed = 1;
    for (int i = 0; i < 5000; i++) {
        const shape size = {random_size(&seed, 20), random_size(&seed, 23), random_size(&seed, 23)};
        const int32_t threads = (int32_t)random_size(&seed, 10);
        assert_in_range(scratch_for(device, KBIT_F32 + i % 3, size, threads, i % 2,
                                    i % 4 ? 0 : KBIT_EXEC_INT8_ACTIVATIONS),
                        1, SCRATCH_LIMIT);
    }
}

static void scratch_is_bounded_for_any_shape_and_threads(void **state) {
    (void)state;
    for_each_tier(plan_random_shapes);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(large_products_are_exact),
        cmocka_unit_test(scratch_is_bounded_for_any_shape_and_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
