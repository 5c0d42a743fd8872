/* The floating-point products: dense, 4-bit, backward and grouped. */
#include <inttypes.h>

#include "backends/cpu/ops/ops.h"
#include "backends/cpu/product/product.h"

static cpu_operand dense_operand(const void *values, kbit_dtype dtype, int64_t stride) {
    return (cpu_operand){.kind = OPERAND_FLOAT, .dtype = dtype, .data = values, .stride = stride};
}

kbit_status cpu_matmul(void *device, const kbit_matmul_args *args, kbit_call *call) {
    cpu_run run = cpu_run_begin(device, call);
    const cpu_result result = {run.kernels, args->dtype, args->bias, args->y, args->ld_y};
    cpu_product product = {
        .m = args->m,
        .n = args->n,
        .k = args->k,
        .activations = dense_operand(args->x, args->dtype, args->ld_x),
        .weights = dense_operand(args->w, args->dtype, args->ld_w),
        .finish = cpu_store_sums,
        .context = &result,
    };
    product.weights.transposed = args->layout == KBIT_LAYOUT_KN;
    return cpu_product_op(&run, &product);
}

/* The product of one group, and what it points to. */
typedef struct {
    cpu_weight4 weight;
    cpu_result result;
    cpu_product product;
    bool may_round;
} group_product;

/* Every 4-bit product is described as a grouped one; backward, x is dy and y is dx. */
static void aim_at_group(group_product *group, const kbit_matmul4_grouped_args *args, bool backward,
                         int64_t index, int64_t row, int64_t rows) {
    group->result.dtype = args->dtype;
    group->result.bias = args->bias ? input_at(args->bias, args->dtype, index * args->n) : NULL;
    group->result.values = args->y ? output_at(args->y, args->dtype, row * args->ld_y) : NULL;
    group->result.stride = args->ld_y;
    group->product = (cpu_product){
        .m = rows,
        .n = backward ? args->k : args->n,
        .k = backward ? args->n : args->k,
        .activations = dense_operand(args->x, args->dtype, args->ld_x),
        .weights = {.kind = OPERAND_CODES4,
                    .data = &group->weight,
                    .first = index * args->n * args->k,
                    .stride = args->k,
                    .transposed = backward},
        .may_round = group->may_round && !backward,
        .finish = cpu_store_sums,
        .context = &group->result,
    };
    group->product.activations.first = row * args->ld_x;
}

static group_product begin_groups(const cpu_run *run, const kbit_weight4 *weight) {
    kbit_weight4 readable = *weight;
    if (run->call->query)
        readable.device_nested_offset = NULL;
    return (group_product){.weight = cpu_weight4_from(&readable),
                           .result.kernels = run->kernels,
                           .may_round = run->call->flags & KBIT_EXEC_INT8_ACTIVATIONS};
}

static kbit_status multiply_whole(void *device, const kbit_matmul4_grouped_args *args,
                                  bool backward, kbit_call *call) {
    cpu_run run = cpu_run_begin(device, call);
    group_product group = begin_groups(&run, args->weight);
    aim_at_group(&group, args, backward, 0, 0, args->m);
    return cpu_product_op(&run, &group.product);
}

static kbit_status check_offsets(const cpu_run *run, const kbit_matmul4_grouped_args *args) {
    for (int64_t i = 0, previous = 0; i <= args->groups; previous = args->offsets[i++])
        if (args->offsets[i] < previous || args->offsets[i] > args->m)
            return run->device->host->fail(KBIT_ERROR_ARGUMENT,
                                           "offsets[%" PRId64 "] is %" PRId64
                                           "; offsets must not fall, and must lie in [0, %" PRId64
                                           "]",
                                           i, args->offsets[i], args->m);
    return KBIT_OK;
}

static kbit_status multiply_groups(void *device, const kbit_matmul4_grouped_args *args,
                                   bool backward, kbit_call *call) {
    cpu_run run = cpu_run_begin(device, call);
    group_product group = begin_groups(&run, args->weight);
    /* A query may not read the offsets, so the plan is that of one group with every row. */
    aim_at_group(&group, args, backward, 0, 0, args->m);
    const cpu_product_plan plan = cpu_product_plan_for(&run, &group.product);
    call->kernel = plan.kernel;
    call->workspace_wanted = (size_t)plan.scratch_bytes;
    if (call->query || args->groups == 0)
        return KBIT_OK;
    kbit_status status = check_offsets(&run, args);
    if (status != KBIT_OK)
        return status;

    const int64_t *offsets = args->offsets;
    int64_t bytes = 0;
    for (int64_t i = 0; i < args->groups; i++) {
        group.product.m = offsets[i + 1] - offsets[i];
        bytes = max64(bytes, cpu_product_plan_for(&run, &group.product).scratch_bytes);
    }
    status = cpu_run_reserve(&run, bytes);
    call->workspace_wanted = (size_t)plan.scratch_bytes;
    for (int64_t i = 0; status == KBIT_OK && i < args->groups; i++) {
        if (offsets[i] == offsets[i + 1])
            continue;
        aim_at_group(&group, args, backward, i, offsets[i], offsets[i + 1] - offsets[i]);
        cpu_product_run(&run, &group.product, run.scratch);
    }
    cpu_run_end(&run);
    return status;
}

#define AS_GROUPED(args, input, output)                                                            \
    {                                                                                              \
        .dtype = (args)->dtype, .m = (args)->m, .n = (args)->n, .k = (args)->k,                    \
        .weight = (args)->weight, .x = (args)->input, .ld_x = (args)->ld_##input,                  \
        .y = (args)->output, .ld_y = (args)->ld_##output                                           \
    }

kbit_status cpu_matmul4(void *device, const kbit_matmul4_args *args, kbit_call *call) {
    kbit_matmul4_grouped_args grouped = AS_GROUPED(args, x, y);
    grouped.bias = args->bias;
    return multiply_whole(device, &grouped, false, call);
}

kbit_status cpu_matmul4_backward(void *device, const kbit_matmul4_backward_args *args,
                                 kbit_call *call) {
    const kbit_matmul4_grouped_args grouped = AS_GROUPED(args, dy, dx);
    return multiply_whole(device, &grouped, true, call);
}

kbit_status cpu_matmul4_grouped(void *device, const kbit_matmul4_grouped_args *args,
                                kbit_call *call) {
    return multiply_groups(device, args, false, call);
}

kbit_status cpu_matmul4_grouped_backward(void *device,
                                         const kbit_matmul4_grouped_backward_args *args,
                                         kbit_call *call) {
    kbit_matmul4_grouped_args grouped = AS_GROUPED(args, dy, dx);
    grouped.groups = args->groups;
    grouped.offsets = args->offsets;
    return multiply_groups(device, &grouped, true, call);
}
