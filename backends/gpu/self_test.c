#include "backends/gpu/self_test.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/gpu/plan.h"
#include "common/numerics/codebooks.h"

enum {
    SIDE = 256, /* the weights are square, so both directions can use them */
    BLOCK_SHIFT = 6,
    MOST_VALUES = GPU_TRIAL_MOST_ROWS * SIDE,
    NAN_BYTE = 0xff, /* an output that is not written stays NaN in every type */
    /* Tuned kernels round each weight to the type, and both sides round the result. */
    ALLOWED_ROUNDINGS = 4,
    PROBLEM_SIZE = 160,
    WORKSPACE_BYTES = 1 << 20, /* on the device, after the operands */
};

typedef union {
    float f32[MOST_VALUES];
    uint16_t narrow[MOST_VALUES];
    int32_t i32[MOST_VALUES];
} values;

/* The same layout on the host and on the device. The bias is the first row of x. */
typedef struct {
    uint8_t codes[SIDE * SIDE]; /* 4-bit products use half */
    float absmax[SIDE * SIDE >> BLOCK_SHIFT];
    values x;
    values portable, tuned;
} operands;
_Static_assert(sizeof(operands) % KBIT_WORKSPACE_ALIGNMENT == 0, "the workspace follows");

typedef struct {
    gpu_device *device;
    const gpu_family *family;
    operands *host, *remote;
    uint32_t random;
    char problem[PROBLEM_SIZE];
} tester;

typedef struct {
    int dtype; /* 0 for int8 */
    bool transposed;
    int64_t rows;
} trial;

static uint32_t random_byte(tester *t) {
    t->random = t->random * 1664525U + 1013904223U;
    return t->random >> 24;
}

static void fill_weights(tester *t) {
    for (size_t i = 0; i < sizeof t->host->codes; i++)
        t->host->codes[i] = (uint8_t)random_byte(t);
    for (size_t i = 0; i < sizeof t->host->absmax / sizeof(float); i++)
        t->host->absmax[i] = 0.25F + (float)random_byte(t) / 256;
}

/* An int8 product reads the bytes of bf16 values, which are as good as any. */
static void fill_x(tester *t, int dtype) {
    for (int i = 0; i < MOST_VALUES; i++) {
        const float value = ((float)random_byte(t) - 127.5F) / 100;
        if (dtype == GPU_F32)
            t->host->x.f32[i] = value;
        else
            t->host->x.narrow[i] = dtype == GPU_F16 ? f32_to_f16(value) : f32_to_bf16(value);
    }
}

static kbit_status enqueue(const tester *t, trial which, bool tuned, bool query) {
    kbit_call call = {.struct_size = sizeof call,
                      .workspace = t->remote + 1,
                      .workspace_bytes = WORKSPACE_BYTES,
                      .tier = tuned ? t->family->tier : 0,
                      .query = query};
    values *output = tuned ? &t->remote->tuned : &t->remote->portable;
    if (!which.dtype) {
        const int8_product_params params = {.x_codes = (const int8_t *)&t->remote->x,
                                            .w = (const int8_t *)t->remote->codes,
                                            .product = output->i32,
                                            .m = which.rows,
                                            .n = SIDE,
                                            .k = SIDE,
                                            .ld_codes = SIDE,
                                            .ld_w = SIDE,
                                            .ld_product = SIDE};
        return (tuned ? t->family->int8_product : gpu_multiply_int8)(t->device, &params, &call);
    }
    matmul_params params = {.weight = {.codes = t->remote->codes,
                                       .absmax = t->remote->absmax,
                                       .block_shift = BLOCK_SHIFT},
                            .x = &t->remote->x,
                            .bias = which.transposed ? NULL : &t->remote->x,
                            .y = output,
                            .groups = 1,
                            .m = which.rows,
                            .width = SIDE,
                            .k = SIDE,
                            .ld_x = SIDE,
                            .ld_w = SIDE,
                            .ld_y = SIDE,
                            .dtype = which.dtype,
                            .transposed = which.transposed};
    memcpy(params.weight.values, nf4_values, sizeof params.weight.values);
    return (tuned ? t->family->matmul4 : gpu_multiply)(t->device, &params, &call);
}

static double value_at(const values *from, int dtype, int64_t i) {
    if (!dtype)
        return from->i32[i];
    if (dtype == GPU_F32)
        return from->f32[i];
    return dtype == GPU_F16 ? f16_to_f32(from->narrow[i]) : bf16_to_f32(from->narrow[i]);
}

static void compare(tester *t, trial which) {
    static const char *const names[] = {"int8", "f32", "f16", "bf16"};
    /* For f32 it is what the order of a sum can change. */
    static const double rounding[] = {0, 0x1p-20, 0x1p-11, 0x1p-8};
    const int64_t count = which.rows * SIDE;
    double squares = 0;
    for (int64_t i = 0; i < count; i++)
        squares += pow(value_at(&t->host->portable, which.dtype, i), 2);
    const double typical = sqrt(squares / (double)count);
    for (int64_t i = 0; i < count; i++) {
        const double want = value_at(&t->host->portable, which.dtype, i);
        const double got = value_at(&t->host->tuned, which.dtype, i);
        if (fabs(got - want) <= ALLOWED_ROUNDINGS * rounding[which.dtype] * (fabs(want) + typical))
            continue;
        snprintf(t->problem, sizeof t->problem,
                 "they gave %.6g where the portable kernel gave %.6g (%s, %s, m=%" PRId64 ")", got,
                 want, names[which.dtype], which.transposed ? "backward" : "forward", which.rows);
        return;
    }
}

static kbit_status run_trial(tester *t, trial which) {
    const kbit_runtime_table *runtime = t->device->backend->runtime;
    if (enqueue(t, which, true, true) == KBIT_ERROR_UNSUPPORTED)
        return KBIT_OK;
    fill_x(t, which.dtype);
    memset(&t->host->tuned, NAN_BYTE, sizeof t->host->tuned);
    kbit_status status =
        runtime->copy(t->device, KBIT_COPY_UPLOAD, t->remote, t->host, sizeof *t->host, NULL);
    if (status == KBIT_OK)
        status = enqueue(t, which, false, false);
    if (status != KBIT_OK)
        return status;
    if (enqueue(t, which, true, false) != KBIT_OK) {
        snprintf(t->problem, sizeof t->problem, "the driver did not start them");
        return runtime->stream_synchronize(t->device, NULL);
    }
    status = runtime->copy(t->device, KBIT_COPY_DOWNLOAD, &t->host->portable, &t->remote->portable,
                           sizeof *t->host - offsetof(operands, portable), NULL);
    if (status == KBIT_OK)
        compare(t, which);
    return status;
}

static kbit_status run_trials(tester *t) {
    static const trial kinds[] = {{0, false, 0},       {GPU_F32, false, 0}, {GPU_F32, true, 0},
                                  {GPU_F16, false, 0}, {GPU_F16, true, 0},  {GPU_BF16, false, 0},
                                  {GPU_BF16, true, 0}};
    fill_weights(t);
    for (size_t kind = 0; kind < sizeof kinds / sizeof *kinds; kind++) {
        trial which = kinds[kind];
        if (which.dtype ? !t->family->matmul4 : !t->family->int8_product)
            continue;
        for (int i = 0; i < GPU_TRIAL_ROW_COUNTS && t->family->row_counts[i]; i++) {
            which.rows = gpu_min(t->family->row_counts[i], GPU_TRIAL_MOST_ROWS);
            const kbit_status status = run_trial(t, which);
            if (status != KBIT_OK || t->problem[0])
                return status;
        }
    }
    return KBIT_OK;
}

kbit_status gpu_self_test(gpu_device *device, const char *device_name, const gpu_family *family,
                          bool *usable) {
    const kbit_runtime_table *runtime = device->backend->runtime;
    tester t = {.device = device, .family = family, .host = calloc(1, sizeof(operands))};
    *usable = false;
    if (!t.host)
        return device->host->fail(KBIT_ERROR_MEMORY, "out of host memory for the self-test");
    void *remote = NULL;
    kbit_status status =
        runtime->alloc(device, KBIT_MEMORY_DEVICE, sizeof(operands) + WORKSPACE_BYTES, &remote);
    if (status == KBIT_OK) {
        t.remote = remote;
        status = run_trials(&t);
        runtime->free(device, KBIT_MEMORY_DEVICE, remote);
    }
    free(t.host);
    if (t.problem[0])
        device->host->log(device->host, KBIT_LOG_WARN,
                          "%s: the %s kernels failed their self-test and are switched off: %s; "
                          "results stay right but come slower. Please report this with the output "
                          "of `kbit doctor`",
                          device_name, family->name, t.problem);
    *usable = status == KBIT_OK && !t.problem[0];
    return status;
}
