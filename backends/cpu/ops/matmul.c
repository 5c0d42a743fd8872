/* The floating-point products: dense, 4-bit, backward and grouped. */
#include "backends/cpu/ops/ops.h"
#include "backends/cpu/product/product.h"

static cpu_operand dense_operand(const void *values, kbit_dtype dtype, int64_t stride) {
    return (cpu_operand){.kind = OPERAND_FLOAT, .dtype = dtype, .data = values, .stride = stride};
}

/* Every product is described as a grouped dense one; backward, x is dy and y is dx. */
typedef struct {
    kbit_matmul_args args;
    cpu_weight4 weight; /* in place of args.w, if it has codes */
    bool has_codes, may_round;
    /* Of the group that it is aimed at. */
    cpu_result result;
    cpu_product product;
} group_product;

static void aim_at_group(group_product *group, int64_t index, int64_t row, int64_t rows) {
    const kbit_matmul_args *args = &group->args;
    group->result.dtype = args->dtype;
    group->result.bias = args->bias ? input_at(args->bias, args->dtype, index * args->n) : NULL;
    group->result.values = args->y ? output_at(args->y, args->dtype, row * args->ld_y) : NULL;
    group->result.stride = args->ld_y;
    group->result.accumulate = args->flags & KBIT_MATMUL_ACCUMULATE;
    cpu_product *product = &group->product;
    *product = (cpu_product){
        .m = rows,
        .n = args->n,
        .k = args->k,
        .activations = dense_operand(args->x, args->dtype, args->ld_x),
        .weights = dense_operand(args->w, args->dtype, args->ld_w),
        .may_round = group->may_round,
        .finish = cpu_store_sums,
        .context = &group->result,
    };
    if (group->has_codes)
        product->weights =
            (cpu_operand){.kind = OPERAND_CODES4, .data = &group->weight, .stride = args->ld_w};
    product->weights.transposed = args->layout == KBIT_LAYOUT_KN;
    product->weights.first = index * (product->weights.transposed ? args->k : args->n) * args->ld_w;
    product->activations.first = row * args->ld_x;
}

/* The core has checked the offsets. */
static kbit_status multiply_groups(cpu_run *run, group_product *group) {
    kbit_call *call = run->call;
    const int64_t *offsets = group->args.offsets;
    /* A query may not read the offsets, so the plan is that of one group with every row. */
    const cpu_product_plan plan = cpu_product_plan_for(run, &group->product);
    call->kernel = plan.kernel;
    call->workspace_wanted = (size_t)plan.scratch_bytes;
    if (call->query)
        return KBIT_OK;

    int64_t bytes = 0;
    for (int64_t i = 0; i < group->args.groups; i++) {
        group->product.m = offsets[i + 1] - offsets[i];
        bytes = max64(bytes, cpu_product_plan_for(run, &group->product).scratch_bytes);
    }
    const kbit_status status = cpu_run_reserve(run, bytes);
    call->workspace_wanted = (size_t)plan.scratch_bytes;
    for (int64_t i = 0; status == KBIT_OK && i < group->args.groups; i++) {
        aim_at_group(group, i, offsets[i], offsets[i + 1] - offsets[i]);
        cpu_product_run(run, &group->product, run->scratch);
    }
    cpu_run_end(run);
    return status;
}

/* `weight` is NULL for dense weights. */
static void describe(group_product *group, const cpu_run *run, const kbit_matmul_args *args,
                     const kbit_weight4 *weight) {
    *group =
        (group_product){.args = *args, .has_codes = weight != NULL, .result.kernels = run->kernels};
    if (weight) {
        group->weight = cpu_weight4_from(weight, max64(args->groups, 1) * args->n * args->k);
        group->may_round =
            run->call->flags & KBIT_EXEC_INT8_ACTIVATIONS && args->layout == KBIT_LAYOUT_NK;
    }
    aim_at_group(group, 0, 0, args->m);
}

static kbit_status multiply(void *device, const kbit_matmul_args *args, const kbit_weight4 *weight,
                            kbit_call *call) {
    cpu_run run = cpu_run_begin(device, call);
    group_product group;
    describe(&group, &run, args, weight);
    return args->groups ? multiply_groups(&run, &group)
                        : cpu_products_op(&run, (cpu_products){&group.product, 1});
}

kbit_status cpu_matmul(void *device, const kbit_matmul_args *args, kbit_call *call) {
    return multiply(device, args, NULL, call);
}

/* The plain and the grouped op of each direction name these fields alike. */
#define FORWARD(args)                                                                              \
    .dtype = (args)->dtype, .m = (args)->m, .n = (args)->n, .k = (args)->k, .x = (args)->x,        \
    .ld_x = (args)->ld_x, .ld_w = (args)->k, .bias = (args)->bias, .y = (args)->y,                 \
    .ld_y = (args)->ld_y
#define BACKWARD(args)                                                                             \
    .dtype = (args)->dtype, .layout = KBIT_LAYOUT_KN, .m = (args)->m, .n = (args)->k,              \
    .k = (args)->n, .x = (args)->dy, .ld_x = (args)->ld_dy, .ld_w = (args)->k, .y = (args)->dx,    \
    .ld_y = (args)->ld_dx
#define GROUPS(args) .groups = (args)->groups, .offsets = (args)->offsets

kbit_status cpu_matmul4_multi(void *device, const kbit_matmul4_multi_args *args, kbit_call *call) {
    cpu_run run = cpu_run_begin(device, call);
    group_product groups[KBIT_MOST_PRODUCTS];
    cpu_product products[KBIT_MOST_PRODUCTS];
    for (int64_t i = 0; i < args->count; i++) {
        const kbit_matmul4_args *one = args->products[i];
        describe(&groups[i], &run, &(kbit_matmul_args){FORWARD(one)}, one->weight);
        products[i] = groups[i].product;
        products[i].rank = one->rank;
        products[i].low = dense_operand(one->low, one->dtype, one->ld_low);
        products[i].up = dense_operand(one->up, one->dtype, one->ld_up);
    }
    return cpu_products_op(&run, (cpu_products){products, args->count});
}

kbit_status cpu_matmul4(void *device, const kbit_matmul4_args *args, kbit_call *call) {
    return cpu_matmul4_multi(device, &(kbit_matmul4_multi_args){.count = 1, .products = &args},
                             call);
}

kbit_status cpu_matmul4_backward(void *device, const kbit_matmul4_backward_args *args,
                                 kbit_call *call) {
    cpu_run run = cpu_run_begin(device, call);
    group_product group;
    describe(&group, &run, &(kbit_matmul_args){BACKWARD(args)}, args->weight);
    group.product.rank = args->rank;
    group.product.low = dense_operand(args->low, args->dtype, args->ld_low);
    group.product.up = dense_operand(args->down, args->dtype, args->ld_down);
    group.product.up.transposed = true;
    return cpu_products_op(&run, (cpu_products){&group.product, 1});
}

kbit_status cpu_matmul4_grouped(void *device, const kbit_matmul4_grouped_args *args,
                                kbit_call *call) {
    return multiply(device, &(kbit_matmul_args){FORWARD(args), GROUPS(args)}, args->weight, call);
}

kbit_status cpu_matmul4_grouped_backward(void *device,
                                         const kbit_matmul4_grouped_backward_args *args,
                                         kbit_call *call) {
    return multiply(device, &(kbit_matmul_args){BACKWARD(args), GROUPS(args)}, args->weight, call);
}
