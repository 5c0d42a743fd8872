/* Prints a digest of what each exact op writes, to be compared between processors. `kbit check`
 * holds the optimizer only to the portable tier of the same build, which a compiler that fuses a
 * multiply and an add would change too. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "tests/backends/cpu_fixture.h"

enum {
    ROWS = 21,
    COLUMNS = 131,
    COUNT = ROWS * COLUMNS,
    BLOCK = 32,
    STEPS = 3,
};

static kbit_device *device;
static kbit_dtype dtype;
static float x[COUNT], grad[COUNT];

static struct {
    float values[COUNT], absmax[COLUMNS], other_absmax[COLUMNS];
    float state1[2 * COUNT], state2[COUNT];
    uint8_t codes[COUNT], outliers[COLUMNS];
} out;

#define RUN(op, ...)                                                                               \
    assert_ok(kbit_##op(device, KBIT_ARGS(kbit_##op##_args, .dtype = dtype, __VA_ARGS__), NULL))

static void report(const char *what, int variant) {
    uint64_t digest = 0xcbf29ce484222325U;
    for (size_t i = 0; i < sizeof out; i++)
        digest = (digest ^ ((const uint8_t *)&out)[i]) * 0x100000001b3U;
    printf("%s %d, dtype %d: %016" PRIx64 "\n", what, variant, (int)dtype, digest);
    memset(&out, 0, sizeof out);
}

/* Over several binades, with a row of subnormals and one of zeros of both signs. */
static void fill_randomly(float *converted, uint64_t seed) {
    static float values[COUNT];
    for (int i = 0; i < COUNT; i++) {
        const int exponent = i / COLUMNS == 1 ? -160 : -29 - (int)(test_random(&seed) % 8);
        values[i] = ldexpf((float)(int32_t)test_random(&seed), i / COLUMNS == 2 ? -300 : exponent);
    }
    assert_ok(kbit_convert(converted, dtype, values, KBIT_F32, COUNT));
}

static void run_codecs(void) {
    for (kbit_type4 type = KBIT_NF4; type <= KBIT_FP4; type++) {
        RUN(quantize4, .type = type, .count = COUNT, .block_size = BLOCK, .input = x,
            .codes = out.codes, .absmax = out.absmax);
        RUN(dequantize4, .count = COUNT, .output = out.values,
            .weight = KBIT_ARGS(kbit_weight4, .type = type, .block_size = BLOCK, .codes = out.codes,
                                .absmax = out.absmax));
        report("4-bit type", (int)type);
    }
    RUN(quantize8, .count = COUNT, .block_size = COLUMNS, .input = x, .codes = out.codes,
        .absmax = out.absmax);
    RUN(dequantize8, .count = COUNT, .block_size = COLUMNS, .codes = out.codes,
        .absmax = out.absmax, .output = out.values);
    report("8-bit block", COLUMNS);
    for (kbit_axis axis = KBIT_PER_ROW; axis <= KBIT_PER_COLUMN; axis++) {
        RUN(int8_quantize, .axis = axis, .rows = ROWS, .columns = COLUMNS, .threshold = 3.9, .x = x,
            .codes = (int8_t *)out.codes, .absmax = out.absmax, .outliers = out.outliers);
        RUN(int8_dequantize, .axis = axis, .rows = ROWS, .columns = COLUMNS,
            .codes = (int8_t *)out.codes, .absmax = out.absmax, .y = out.values);
        report("int8 axis", (int)axis);
    }
}

static void run_optimizer(kbit_rule rule, int32_t state_bits) {
    const kbit_optimizer_tensor tensor = {
        .count = COUNT,
        .param = memcpy(out.values, x, sizeof x),
        .grad = grad,
        .state1 = out.state1,
        .state2 = out.state2,
        .absmax1 = out.absmax,
        .absmax2 = out.other_absmax,
    };
    for (int64_t step = 1; step <= STEPS; step++)
        RUN(optimizer_step, .rule = rule, .state_bits = state_bits, .tensors = &tensor,
            .tensor_count = 1, .tensor_stride = sizeof tensor, .step = step,
            .flags = step % 2 ? KBIT_STEP_STOCHASTIC_ROUNDING : 0, .lr = 0.03, .beta1 = 0.85,
            .beta2 = 0.995, .beta3 = 0.9999, .alpha = 3, .eps = 1e-7, .weight_decay = 0.05);
    report(state_bits == 8 ? "8-bit rule" : "32-bit rule", (int)rule);
}

int main(void) {
    static const kbit_rule rules[] = {KBIT_ADAM,     KBIT_ADEMAMIX, KBIT_LION,
                                      KBIT_MOMENTUM, KBIT_RMSPROP,  KBIT_ADAGRAD};
    device = open_cpu(NULL, NULL);
    for (dtype = KBIT_F32; dtype <= KBIT_BF16; dtype++) {
        fill_randomly(x, 1);
        fill_randomly(grad, 2);
        run_codecs();
        for (size_t i = 0; i < sizeof rules / sizeof *rules; i++) {
            run_optimizer(rules[i], 8);
            run_optimizer(rules[i], 32);
        }
    }
    close_cpu(device);
    return 0;
}
