/* kbit bench without a model: the main ops on typical shapes. */
#include <inttypes.h>
#include <stdio.h>

#include "cli/bench/bench.h"

enum { BLOCK4 = 64, MOST_CALLS = 32, HIDDEN = 4096, EXPERTS = 32 };

static size_t value_bytes(const bench *b, int64_t count) {
    return (size_t)count * kbit_dtype_size(b->dtype);
}

static void *take_values(bench *b, int64_t count) {
    return bench_take(b, POOL_VALUES, value_bytes(b, count));
}

static void *take_output(bench *b, int64_t count) {
    return bench_take(b, POOL_OUTPUT, value_bytes(b, count));
}

static void *take_bytes(bench *b, int64_t count) {
    return bench_take(b, POOL_BYTES, (size_t)count);
}

static float *take_scales(bench *b, int64_t count) {
    return bench_take(b, POOL_SCALES, (size_t)count * sizeof(float));
}

static kbit_weight4 take_weight(bench *b, int64_t count) {
    kbit_weight4 weight = {.struct_size = sizeof weight,
                           .type = KBIT_NF4,
                           .block_size = BLOCK4,
                           .nested_offset = 0.03F};
    weight.codes = take_bytes(b, count / 2);
    weight.scale_codes = take_bytes(b, count / BLOCK4);
    weight.nested_absmax = take_scales(b, blocks_of(count / BLOCK4, KBIT_NESTED_BLOCK));
    return weight;
}

/* Activations stay in the same place, as they would come from the layer before. */
kbit_status bench_product_step(bench *b, const void *work, int64_t index, kbit_plan *plan) {
    const bench_workload *w = work;
    const void *x = b->pools[POOL_VALUES];
    void *y = b->pools[POOL_OUTPUT];
    (void)index;
    if (w->op == KBIT_OP_INT8_LINEAR)
        return bench_call(b, w->op,
                          KBIT_ARGS(kbit_int8_linear_args, .dtype = b->dtype, .m = w->m, .n = w->n,
                                    .k = w->k, .threshold = INT8_THRESHOLD, .x = x,
                                    .w = take_bytes(b, w->n * w->k),
                                    .w_absmax = take_scales(b, w->n), .y = y),
                          plan);
    const kbit_weight4 weight = take_weight(b, w->n * w->k * (w->offsets ? EXPERTS : 1));
    if (w->offsets)
        return bench_call(b, w->op,
                          KBIT_ARGS(kbit_matmul4_grouped_args, .dtype = b->dtype, .m = w->m,
                                    .n = w->n, .k = w->k, .groups = EXPERTS, .offsets = w->offsets,
                                    .x = x, .weight = &weight, .y = y),
                          plan);
    if (w->op == KBIT_OP_MATMUL4_BACKWARD)
        return bench_call(b, w->op,
                          KBIT_ARGS(kbit_matmul4_backward_args, .dtype = b->dtype, .m = w->m,
                                    .n = w->n, .k = w->k, .dy = x, .weight = &weight, .dx = y),
                          plan);
    return bench_call(b, w->op,
                      KBIT_ARGS(kbit_matmul4_args, .dtype = b->dtype, .m = w->m, .n = w->n,
                                .k = w->k, .x = x, .weight = &weight, .y = y),
                      plan);
}

static kbit_status adam_step(bench *b, int64_t count, kbit_plan *plan) {
    kbit_optimizer_tensor tensor = {
        .count = count, .param = take_output(b, count), .grad = take_values(b, count)};
    tensor.state1 = take_bytes(b, count);
    tensor.state2 = take_bytes(b, count);
    tensor.absmax1 = take_scales(b, count / KBIT_STATE_BLOCK);
    tensor.absmax2 = take_scales(b, count / KBIT_STATE_BLOCK);
    return bench_call(b, KBIT_OP_OPTIMIZER_STEP,
                      KBIT_ARGS(kbit_optimizer_step_args, .rule = KBIT_ADAM, .dtype = b->dtype,
                                .state_bits = 8, .tensors = &tensor, .tensor_count = 1,
                                .tensor_stride = sizeof tensor, .step = 10, .lr = 1e-3,
                                .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8, .weight_decay = 0.01),
                      plan);
}

static kbit_status streaming_step(bench *b, const void *work, int64_t index, kbit_plan *plan) {
    const bench_workload *w = work;
    const int64_t count = w->k;
    (void)index;
    switch (w->op) {
    case KBIT_OP_QUANTIZE4:
        return bench_call(
            b, w->op,
            KBIT_ARGS(kbit_quantize4_args, .dtype = b->dtype, .type = KBIT_NF4, .count = count,
                      .block_size = BLOCK4, .input = take_values(b, count),
                      .codes = take_bytes(b, count / 2), .absmax = take_scales(b, count / BLOCK4)),
            plan);
    case KBIT_OP_DEQUANTIZE4: {
        const kbit_weight4 weight = take_weight(b, count);
        return bench_call(b, w->op,
                          KBIT_ARGS(kbit_dequantize4_args, .dtype = b->dtype, .count = count,
                                    .weight = &weight, .output = take_output(b, count)),
                          plan);
    }
    case KBIT_OP_QUANTIZE8:
        return bench_call(b, w->op,
                          KBIT_ARGS(kbit_quantize8_args, .dtype = b->dtype, .count = count,
                                    .block_size = KBIT_STATE_BLOCK, .input = take_values(b, count),
                                    .codes = take_bytes(b, count),
                                    .absmax = take_scales(b, count / KBIT_STATE_BLOCK)),
                          plan);
    case KBIT_OP_DEQUANTIZE8:
        return bench_call(b, w->op,
                          KBIT_ARGS(kbit_dequantize8_args, .dtype = b->dtype, .count = count,
                                    .block_size = KBIT_STATE_BLOCK, .codes = take_bytes(b, count),
                                    .absmax = take_scales(b, count / KBIT_STATE_BLOCK),
                                    .output = take_output(b, count)),
                          plan);
    default:
        return adam_step(b, count, plan);
    }
}

/* What is read and written for one weight or value, apart from activations. */
static double bytes_per_value(const bench *b, kbit_op op) {
    const double value = (double)value_bytes(b, 1);
    const double nested4 = 0.5 + (1.0 + (double)sizeof(float) / KBIT_NESTED_BLOCK) / BLOCK4;
    const double blockwise8 = 1.0 + (double)sizeof(float) / KBIT_STATE_BLOCK;
    switch (op) {
    case KBIT_OP_QUANTIZE4:
        return value + 0.5 + (double)sizeof(float) / BLOCK4;
    case KBIT_OP_DEQUANTIZE4:
        return value + nested4;
    case KBIT_OP_QUANTIZE8:
    case KBIT_OP_DEQUANTIZE8:
        return value + blockwise8;
    case KBIT_OP_OPTIMIZER_STEP:
        return 3 * value + 4 * blockwise8;
    case KBIT_OP_INT8_LINEAR:
        return 1.0;
    default:
        return nested4;
    }
}

static kbit_status measure(bench *b, bench_workload w, bool is_product) {
    const int64_t groups = w.offsets ? EXPERTS : 1;
    bench_result result = {.bytes = bytes_per_value(b, w.op) * (double)(groups * w.n * w.k)};
    const int64_t calls = smaller((int64_t)((double)b->pool_bytes / result.bytes) + 2, MOST_CALLS);
    const char *name = kbit_op_name(w.op);
    char label[80];
    if (is_product) {
        result.bytes += (double)value_bytes(b, w.m * (w.n + w.k));
        result.flops = 2.0 * (double)(w.m * w.n * w.k);
    }
    TRY(bench_time(b, is_product ? bench_product_step : streaming_step, &w, calls, true, &result));
    if (is_product)
        snprintf(label, sizeof label, "%-16s %" PRId64 "x%" PRId64 " m=%" PRId64, name, w.n, w.k,
                 w.m);
    else
        snprintf(label, sizeof label, "%-16s %" PRId64 " values", name, w.k);
    bench_report(b, label, &result, "",
                 is_product ? json_pack("{ss sI sI sI sI}", "op", name, "m", (json_int_t)w.m, "n",
                                        (json_int_t)w.n, "k", (json_int_t)w.k, "groups",
                                        (json_int_t)groups)
                            : json_pack("{ss sI}", "op", name, "count", (json_int_t)w.k));
    return KBIT_OK;
}

static kbit_status measure_experts(bench *b, int64_t rows_each) {
    int64_t offsets[EXPERTS + 1];
    void *memory = NULL;
    for (int i = 0; i <= EXPERTS; i++)
        offsets[i] = i * rows_each;
    TRY(kbit_alloc(b->device, KBIT_MEMORY_DEVICE, sizeof offsets, &memory));
    kbit_status status = kbit_upload(b->device, memory, offsets, sizeof offsets, b->exec.stream);
    if (!status)
        status = measure(
            b, (bench_workload){KBIT_OP_MATMUL4_GROUPED, EXPERTS * rows_each, 768, 2048, memory},
            true);
    kbit_free(b->device, memory);
    return status;
}

kbit_status bench_ops(bench *b) {
    /* The optimizer is last, as it changes the scales that the others read. */
    static const kbit_op streaming[] = {KBIT_OP_QUANTIZE4, KBIT_OP_DEQUANTIZE4, KBIT_OP_QUANTIZE8,
                                        KBIT_OP_DEQUANTIZE8, KBIT_OP_OPTIMIZER_STEP};
    const bool is_cpu = b->info.kind == KBIT_DEVICE_CPU;
    const int64_t batch = is_cpu ? 128 : 1024;
    const int64_t wide = is_cpu ? HIDDEN : 14336;
    const bench_workload products[] = {
        {KBIT_OP_MATMUL4, 1, is_cpu ? 14336 : HIDDEN, HIDDEN, NULL},
        {KBIT_OP_MATMUL4, 1, wide, HIDDEN, NULL},
        {KBIT_OP_MATMUL4, 4, wide, HIDDEN, NULL},
        {KBIT_OP_MATMUL4, 16, wide, HIDDEN, NULL},
        {KBIT_OP_MATMUL4, 64, wide, HIDDEN, NULL},
        {KBIT_OP_MATMUL4, batch, wide, HIDDEN, NULL},
        {KBIT_OP_MATMUL4_BACKWARD, batch, wide, HIDDEN, NULL},
        {KBIT_OP_INT8_LINEAR, 1, wide, HIDDEN, NULL},
        {KBIT_OP_INT8_LINEAR, 16, wide, HIDDEN, NULL},
        {KBIT_OP_INT8_LINEAR, batch, wide, HIDDEN, NULL},
    };
    bench_print_heading(b, "op", "");
    for (int i = 0; i < COUNT_OF(products); i++)
        TRY(measure(b, products[i], true));
    TRY(measure_experts(b, 2));
    /* Two calls' worth of the widest operand fit in a pool. */
    const int64_t blocks = (int64_t)(b->pool_bytes / 2 / value_bytes(b, KBIT_STATE_BLOCK));
    for (int i = 0; i < COUNT_OF(streaming); i++)
        TRY(measure(b, (bench_workload){streaming[i], 1, 1, blocks * KBIT_STATE_BLOCK, NULL},
                    false));
    return KBIT_OK;
}
