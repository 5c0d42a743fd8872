/* The CPU plugin's results do not depend on threads, forks or the floating-point environment; and
 * outside floating-point products, not on the tier either. */
#include <fenv.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/backends/cpu_fixture.h"

enum {
    N = 331,
    K = 608,
    COUNT = N * K, /* several tasks' worth, with a ragged end */
    BLOCK = 64,
    RESULT_BYTES = 48 << 20,
    HUNG_SECONDS = 120,
};

/* Every output of a series of ops, one after another. */
typedef struct {
    kbit_device *device;
    kbit_exec exec;
    kbit_dtype dtype;
    const void *x, *grad, *odd_grad;
    char *bytes;
    size_t used;
} results;

typedef void (*workload)(results *out);

static void *output(results *out, size_t count, size_t size) {
    void *start = out->bytes + out->used;
    out->used += (count * size / sizeof(int64_t) + 1) * sizeof(int64_t);
    assert_true(out->used <= RESULT_BYTES);
    return start;
}

static void *real_output(results *out, size_t count) {
    return output(out, count, kbit_dtype_size(out->dtype));
}

static void *converted_to(kbit_dtype dtype, const float *values) {
    void *converted = malloc(COUNT * sizeof *values);
    assert_ok(kbit_convert(converted, dtype, values, KBIT_F32, COUNT));
    return converted;
}

/* Of magnitudes over several binades, with a stretch of zeros and one of subnormals. */
static void *random_values(kbit_dtype dtype, uint64_t seed) {
    static float values[COUNT];
    for (int i = 0; i < COUNT; i++) {
        const int exponent = i / K == 1 ? -160 : -29 - (int)(test_random(&seed) % 8);
        values[i] = i / K == 2 ? 0.0F : ldexpf((float)(int32_t)test_random(&seed), exponent);
    }
    return converted_to(dtype, values);
}

/* Negative values too small for a code beside zeros of both signs, then blocks that overflow. */
static void *odd_values(kbit_dtype dtype) {
    static const float usual[] = {1.0F, -0.0F, -1e-7F, 0.0F, -0x1p-140F, -3e4F, 1e-7F};
    static const float overflowing[] = {NAN, INFINITY, -INFINITY, 1e30F};
    static float values[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        values[i] = usual[i % (sizeof usual / sizeof *usual)];
    for (size_t i = 0; i < sizeof overflowing / sizeof *overflowing; i++)
        values[(i + 1) * K] = overflowing[i];
    return converted_to(dtype, values);
}

#define RUN(op, ...)                                                                               \
    assert_ok(kbit_##op(out->device, KBIT_ARGS(kbit_##op##_args, __VA_ARGS__), &out->exec))

static kbit_weight4 quantize4(results *out, kbit_type4 type) {
    uint8_t *codes = output(out, COUNT / 2, 1);
    uint8_t *scale_codes = output(out, COUNT / BLOCK + 1, 1);
    float *nested = output(out, COUNT / BLOCK / KBIT_NESTED_BLOCK + 1, sizeof(float));
    float *offset = output(out, 1, sizeof(float));
    RUN(quantize4, .dtype = out->dtype, .type = type, .count = COUNT, .block_size = BLOCK,
        .input = out->x, .codes = codes, .scale_codes = scale_codes, .nested_absmax = nested,
        .nested_offset = offset);
    return *KBIT_ARGS(kbit_weight4, .type = type, .block_size = BLOCK, .codes = codes,
                      .scale_codes = scale_codes, .nested_absmax = nested,
                      .device_nested_offset = offset);
}

static void run_codecs(results *out) {
    for (kbit_type4 type = KBIT_NF4; type <= KBIT_FP4; type++) {
        const kbit_weight4 weight = quantize4(out, type);
        RUN(dequantize4, .dtype = out->dtype, .first = 3, .count = COUNT - 3, .weight = &weight,
            .output = real_output(out, COUNT));
    }
    uint8_t *codes = output(out, COUNT, 1);
    float *absmax = output(out, N, sizeof(float));
    RUN(quantize8, .dtype = out->dtype, .count = COUNT, .block_size = K + 1, .input = out->x,
        .codes = codes, .absmax = absmax);
    RUN(dequantize8, .dtype = out->dtype, .count = COUNT, .block_size = K + 1, .codes = codes,
        .absmax = absmax, .output = real_output(out, COUNT));
}

static void run_int8(results *out) {
    const double threshold = 3.999;
    int8_t *codes = output(out, COUNT, 1);
    float *absmax = output(out, K, sizeof(float));
    RUN(int8_quantize, .dtype = out->dtype, .axis = KBIT_PER_COLUMN, .rows = N, .columns = K,
        .threshold = threshold, .x = out->x, .codes = output(out, COUNT, 1), .absmax = absmax,
        .outliers = output(out, K, 1));
    absmax = output(out, N, sizeof(float));
    RUN(int8_quantize, .dtype = out->dtype, .rows = N, .columns = K, .x = out->x, .codes = codes,
        .absmax = absmax);
    RUN(int8_dequantize, .dtype = out->dtype, .rows = N, .columns = K, .codes = codes,
        .absmax = absmax, .y = real_output(out, COUNT));
    for (int64_t m = 3; m < 100; m += 67)
        RUN(int8_linear, .dtype = out->dtype, .m = m, .n = N, .k = K, .threshold = threshold,
            .x = out->grad, .w = codes, .w_absmax = absmax, .bias = out->x,
            .y = real_output(out, m * N));
}

static void run_optimizer(results *out, kbit_rule rule, int32_t state_bits, const void *grad) {
    enum { BLOCKS = COUNT / KBIT_STATE_BLOCK + 1 };
    const kbit_optimizer_tensor tensor = {
        .count = COUNT,
        .param = memcpy(real_output(out, COUNT), out->x, COUNT * kbit_dtype_size(out->dtype)),
        .grad = grad,
        .state1 = output(out, 2 * (size_t)COUNT, state_bits / 8),
        .state2 = output(out, COUNT, state_bits / 8),
        .absmax1 = output(out, 2 * (size_t)BLOCKS, sizeof(float)),
        .absmax2 = output(out, BLOCKS, sizeof(float)),
    };
    for (int64_t step = 1; step <= 2; step++)
        RUN(optimizer_step, .rule = rule, .dtype = out->dtype, .state_bits = state_bits,
            .flags = KBIT_STEP_STOCHASTIC_ROUNDING, .tensors = &tensor, .tensor_count = 1,
            .tensor_stride = sizeof tensor, .step = step, .lr = 0.01, .beta1 = 0.9, .beta2 = 0.99,
            .beta3 = 0.999, .alpha = 5, .eps = 1e-8, .weight_decay = 0.1,
            .max_unorm = rule == KBIT_LAMB ? 0.01 : 0);
}

static void run_exact_ops(results *out) {
    run_codecs(out);
    run_int8(out);
    run_optimizer(out, KBIT_ADAM, 8, out->grad);
    run_optimizer(out, KBIT_ADAM, 8, out->odd_grad);
    run_optimizer(out, KBIT_ADEMAMIX, 8, out->grad);
    run_optimizer(out, KBIT_LAMB, 32, out->grad);
}

static void run_products(results *out) {
    const kbit_weight4 weight = quantize4(out, KBIT_NF4);
    for (int64_t m = 1; m < 100; m = m * 5 + 2) {
        RUN(matmul4, .dtype = out->dtype, .m = m, .n = N, .k = K, .x = out->grad, .weight = &weight,
            .y = real_output(out, m * N));
        out->exec.flags = KBIT_EXEC_INT8_ACTIVATIONS;
        RUN(matmul4, .dtype = out->dtype, .m = m, .n = N, .k = K, .x = out->grad, .weight = &weight,
            .y = real_output(out, m * N));
        out->exec.flags = 0;
        RUN(matmul4_backward, .dtype = out->dtype, .m = m, .n = N, .k = K, .dy = out->grad,
            .weight = &weight, .dx = real_output(out, m * K));
    }
    RUN(matmul, .dtype = out->dtype, .m = N, .n = 5, .k = K, .x = out->grad, .w = out->x,
        .y = real_output(out, 5 * (size_t)N));
}

static void run_all_ops(results *out) {
    run_exact_ops(out);
    run_products(out);
}

static results results_of(workload work, kbit_device *device, int32_t threads, int rounding) {
    results out = {.device = device,
                   .exec = {.struct_size = sizeof out.exec, .num_threads = threads},
                   .bytes = calloc(RESULT_BYTES, 1)};
    for (out.dtype = KBIT_F32; out.dtype <= KBIT_BF16; out.dtype++) {
        void *x = random_values(out.dtype, 1);
        void *grad = random_values(out.dtype, 2);
        void *odd_grad = odd_values(out.dtype);
        out.odd_grad = odd_grad;
        out.x = x;
        out.grad = grad;
        fesetround(rounding);
        work(&out);
        assert_int_equal(fegetround(), rounding);
        fesetround(FE_TONEAREST);
        free(x);
        free(grad);
        free(odd_grad);
    }
    return out;
}

/* Frees `other`. */
static int is_same(const results *expected, results other) {
    const int same = memcmp(expected->bytes, other.bytes, expected->used) == 0;
    free(other.bytes);
    return same;
}

static void compare_thread_counts(kbit_device *device) {
    const results alone = results_of(run_all_ops, device, 1, FE_TONEAREST);
    assert_true(is_same(&alone, results_of(run_all_ops, device, 2, FE_TONEAREST)));
    assert_true(is_same(&alone, results_of(run_all_ops, device, 7, FE_TONEAREST)));
    free(alone.bytes);
}

static void thread_counts_give_the_same_bits(void **state) {
    (void)state;
    for_each_tier(compare_thread_counts);
}

static void compare_with_portable(kbit_device *device) {
    kbit_device *portable = open_cpu("portable", NULL);
    const results expected = results_of(run_exact_ops, portable, 1, FE_TONEAREST);
    assert_true(is_same(&expected, results_of(run_exact_ops, device, 1, FE_TONEAREST)));
    free(expected.bytes);
    close_cpu(portable);
}

static void tiers_give_the_same_bits(void **state) {
    (void)state;
    for_each_tier(compare_with_portable);
}

static void the_callers_rounding_mode_is_ignored_and_kept(void **state) {
    (void)state;
    kbit_device *device = open_cpu(NULL, NULL);
    const results nearest = results_of(run_all_ops, device, 2, FE_TONEAREST);
    assert_true(is_same(&nearest, results_of(run_all_ops, device, 2, FE_UPWARD)));
    free(nearest.bytes);
    close_cpu(device);
}

static void threads_work_after_a_fork(void **state) {
    (void)state;
    kbit_device *device = open_cpu(NULL, NULL);
    const results before = results_of(run_products, device, 3, FE_TONEAREST);
    const pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        alarm(HUNG_SECONDS);
        _exit(!is_same(&before, results_of(run_products, device, 3, FE_TONEAREST)));
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_true(is_same(&before, results_of(run_products, device, 3, FE_TONEAREST)));
    free(before.bytes);
    close_cpu(device);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(thread_counts_give_the_same_bits),
        cmocka_unit_test(tiers_give_the_same_bits),
        cmocka_unit_test(the_callers_rounding_mode_is_ignored_and_kept),
        cmocka_unit_test(threads_work_after_a_fork),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
