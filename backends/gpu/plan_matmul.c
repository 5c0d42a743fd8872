/* Launches of the floating-point products, which all become one matmul_params. */
#include "backends/gpu/plan.h"

enum {
    /* Above this many rows, decoding a tile once beats decoding it for every batch. */
    GEMV_MOST_ROWS = 3 * GEMV_MOST_BATCH,
    RAGGED_MOST_ROWS = 4 * RAGGED_BATCH,
    GEMV_MOST_STRIDE = 1 << 25, /* so that the bytes of a tile's rows count in 32 bits */
    GEMV_LONGEST_SPAN = 256,    /* one step of its lanes */
};

static kbit_status multiply_tuned(gpu_device *device, const matmul_params *params,
                                  kbit_call *call) {
    if (params->weight.traits & ~device->backend->matmul4_traits)
        return gpu_decline(device, "each tuned kernel", "none takes weights of this format");
    return device->backend->matmul4(device, params, call);
}

static int64_t rows_per_group(const matmul_params *params) {
    return gpu_divide_up(params->m, params->groups > 0 ? params->groups : 1);
}

static bool has_byte_codes(const matmul_params *params) {
    return params->weight.traits & TRAITS_OF_BYTE_CODES;
}

static bool suits_gemv(const matmul_params *params) {
    const int64_t x_pitch = params->ld_x * gpu_value_bytes(params->dtype);
    const double most_tiles =
        ((double)params->m + (double)params->groups) * (double)params->width / GEMV_WIDTH(1);
    const bool has_spans = !IS_PACKED(params->weight) || params->weight.exact_reciprocal;
    return rows_per_group(params) <= GEMV_MOST_ROWS && has_spans &&
           params->width >= GEMV_WIDTH(GEMV_MOST_BATCH) && params->k > 0 && params->k % 8 == 0 &&
           gpu_is_aligned(params->weight.codes, has_byte_codes(params) ? 8 : 4) &&
           gpu_is_aligned(params->x, 16) && x_pitch % 16 == 0 && params->k <= GEMV_MOST_STRIDE &&
           params->ld_x <= GEMV_MOST_STRIDE && most_tiles < INT32_MAX;
}

static int64_t gemv_tiles(const matmul_params *params, int batch) {
    return ROW_TILE_SLOTS(params, batch) * gpu_divide_up(params->width, GEMV_WIDTH(batch));
}

/* The longest power of two that divides the rows and the blocks. */
static int64_t gemv_span(const matmul_params *params) {
    const weight_params *weight = &params->weight;
    const int64_t block = !IS_PACKED(*weight)      ? (int64_t)1 << weight->block_shift
                          : weight->row_blocks > 1 ? weight->block_size
                                                   : 0;
    const int64_t sizes = params->k | block | GEMV_LONGEST_SPAN;
    return sizes & -sizes;
}

/* For flat weights, and for packed ones of 4 and of 8 bits. */
#define GEMV_NAMES(name) name, name "_packed4", name "_packed8"
/* clang-format off */
#define GEMV_SIZE(m) \
    {{GEMV_NAMES("gemv4_m" #m)}, {GEMV_NAMES("gemv4_m" #m "_f32")}, \
     GPU_KERNEL_gemv4_m##m##_f32, GPU_KERNEL_gemv4_m##m##_packed4, m}
/* clang-format on */

static kbit_status multiply_gemv(gpu_device *device, matmul_params params, kbit_call *call) {
    static const struct {
        const char *names[3], *f32_names[3];
        gpu_kernel f32, packed4;
        int batch;
    } sizes[] = {GEMV_SIZE(1), GEMV_SIZE(4), GEMV_SIZE(8), GEMV_SIZE(16)};
    int size = 0;
    while (sizes[size].batch < gpu_min(rows_per_group(&params), GEMV_MOST_BATCH))
        size++;
    /* A smaller batch sums in the same order, and spreads a narrow product over more of the GPU. */
    while (size > 1 && 2 * gemv_tiles(&params, sizes[size].batch) <= device->compute_units)
        size--;
    params.span_shift = gpu_log2(gemv_span(&params));
    const int packing = IS_PACKED(params.weight) + has_byte_codes(&params);
    const gpu_kernel kernel = packing ? (gpu_kernel)(sizes[size].packed4 + packing - 1)
                                      : gpu_for_dtype(sizes[size].f32, params.dtype);
    call->kernel = (params.dtype == KBIT_F32 ? sizes[size].f32_names : sizes[size].names)[packing];
    GPU_LAUNCH(device, call, kernel, gemv_tiles(&params, sizes[size].batch), GPU_ANY_RESIDENT,
               &params);
    return KBIT_OK;
}

kbit_status gpu_multiply(gpu_device *device, const matmul_params *params, kbit_call *call) {
    if (!params->is_dense && call->tier > 0 && device->backend->matmul4) {
        const kbit_status status = multiply_tuned(device, params, call);
        if (status != KBIT_ERROR_UNSUPPORTED)
            return status;
    }
    const bool is_forward4 = !params->is_dense && !params->transposed;
    if (is_forward4 && suits_gemv(params))
        return multiply_gemv(device, *params, call);
    const bool packed = IS_PACKED(params->weight);
    const bool is_ragged_gemv = is_forward4 && !params->offsets;
    const int64_t strips = gpu_divide_up(params->width, RAGGED_WIDTH);
    if (is_ragged_gemv && packed && params->m <= RAGGED_BATCH) {
        call->kernel = "gemv4_single_packed";
        GPU_LAUNCH(device, call, GPU_KERNEL_gemv4_single_packed, params->m * strips,
                   GPU_ANY_RESIDENT, params);
    } else if (is_ragged_gemv && !packed && params->m <= RAGGED_MOST_ROWS) {
        const bool single = params->m == 1;
        call->kernel = single ? "gemv4_single" : "gemv4_batch";
        GPU_LAUNCH(device, call, single ? GPU_KERNEL_gemv4_single : GPU_KERNEL_gemv4_batch,
                   gpu_divide_up(params->m, RAGGED_BATCH) * strips, GPU_ANY_RESIDENT, params);
    } else {
        call->kernel = packed ? "matmul_tile_packed" : "matmul_tile";
        GPU_LAUNCH(device, call, packed ? GPU_KERNEL_matmul_tile_packed : GPU_KERNEL_matmul_tile,
                   ROW_TILE_SLOTS(params, MATMUL_TILE) * gpu_divide_up(params->width, MATMUL_TILE),
                   GPU_ANY_RESIDENT, params);
    }
    return KBIT_OK;
}

/* The plain and the grouped op of each direction name these fields alike. */
#define FORWARD_FIELDS(args)                                                                       \
    .x = (args)->x, .ld_x = (args)->ld_x, .bias = (args)->bias, .y = (args)->y,                    \
    .ld_y = (args)->ld_y, .m = (args)->m, .width = (args)->n, .k = (args)->k,                      \
    .dtype = (args)->dtype
#define BACKWARD_FIELDS(args)                                                                      \
    .x = (args)->dy, .ld_x = (args)->ld_dy, .y = (args)->dx, .ld_y = (args)->ld_dx,                \
    .m = (args)->m, .width = (args)->k, .k = (args)->n, .dtype = (args)->dtype, .transposed = 1
#define WEIGHT_FIELDS(args)                                                                        \
    .weight = gpu_weight_params((args)->weight, (args)->k), .ld_w = (args)->k

#define LOW_RANK_FIELDS(args, name)                                                                \
    .rank = (uint32_t)gpu_min((args)->rank, INT32_MAX), .low = (args)->low,                        \
    .ld_low = (args)->ld_low, .adapter = (args)->name, .ld_adapter = (args)->ld_##name

static kbit_status multiply_with_term(gpu_device *device, const matmul_params *params,
                                      kbit_call *call) {
    if (!params->rank)
        return gpu_multiply(device, params, call);
    const kbit_status status = call->tier > 0 && device->backend->matmul4_low_rank
                                   ? device->backend->matmul4_low_rank(device, params, call)
                                   : KBIT_ERROR_UNSUPPORTED;
    return status == KBIT_ERROR_UNSUPPORTED ? gpu_leave_to_core(device, "the low-rank term")
                                            : status;
}

/* Without its workspace, a product that would be rounded runs as it is, and asks for enough. */
static kbit_status multiply_ungrouped(gpu_device *device, const matmul_params *params,
                                      kbit_call *call) {
    if (!gpu_would_round(device, params, call))
        return multiply_with_term(device, params, call);
    kbit_status status = gpu_multiply_rounded(device, params, call);
    const size_t wanted = call->workspace_wanted;
    if (status != KBIT_ERROR_UNSUPPORTED || !wanted)
        return status;
    call->workspace_wanted = 0;
    status = multiply_with_term(device, params, call);
    if (call->workspace_wanted < wanted)
        call->workspace_wanted = wanted;
    return status;
}

kbit_status gpu_matmul(void *device, const kbit_matmul_args *args, kbit_call *call) {
    const matmul_params params = {FORWARD_FIELDS(args),
                                  .is_dense = 1,
                                  .dense = args->w,
                                  .accumulates = (args->flags & KBIT_MATMUL_ACCUMULATE) != 0,
                                  .ld_w = args->ld_w,
                                  .transposed = args->layout == KBIT_LAYOUT_KN,
                                  .groups = args->groups ? args->groups : 1,
                                  .offsets = args->offsets};
    return gpu_multiply(device, &params, call);
}

kbit_status gpu_gather_columns(void *device, const kbit_gather_columns_args *args,
                               kbit_call *call) {
    const matmul_params params = {.dense = args->order,
                                  .x = args->x,
                                  .ld_x = args->ld_x,
                                  .y = args->y,
                                  .ld_y = args->ld_y,
                                  .m = args->m,
                                  .width = args->columns,
                                  .dtype = args->dtype,
                                  .groups = args->groups ? args->groups : 1,
                                  .offsets = args->offsets};
    call->kernel = "gather_columns";
    GPU_LAUNCH(device, call, GPU_KERNEL_gather_columns, args->m, GPU_ANY_RESIDENT, &params);
    return KBIT_OK;
}

static matmul_params forward_params(const kbit_matmul4_args *args) {
    return (matmul_params){FORWARD_FIELDS(args), WEIGHT_FIELDS(args), LOW_RANK_FIELDS(args, up),
                           .groups = 1};
}

kbit_status gpu_matmul4(void *device, const kbit_matmul4_args *args, kbit_call *call) {
    const matmul_params params = forward_params(args);
    return multiply_ungrouped(device, &params, call);
}

kbit_status gpu_matmul4_multi(void *device, const kbit_matmul4_multi_args *args, kbit_call *call) {
    gpu_device *gpu = device;
    matmul_params products[KBIT_MOST_PRODUCTS];
    for (int i = 0; i < args->count; i++) {
        products[i] = forward_params(args->products[i]);
        if (gpu_would_round(gpu, &products[i], call))
            return gpu_leave_to_core(gpu, "rounded products");
    }
    const kbit_status status =
        call->tier > 0 && gpu->backend->matmul4_multi
            ? gpu->backend->matmul4_multi(gpu, products, (int)args->count, call)
            : KBIT_ERROR_UNSUPPORTED;
    return status == KBIT_ERROR_UNSUPPORTED ? gpu_leave_to_core(gpu, "the products") : status;
}

kbit_status gpu_matmul4_backward(void *device, const kbit_matmul4_backward_args *args,
                                 kbit_call *call) {
    const matmul_params params = {BACKWARD_FIELDS(args), WEIGHT_FIELDS(args),
                                  LOW_RANK_FIELDS(args, down), .groups = 1};
    return multiply_ungrouped(device, &params, call);
}

kbit_status gpu_matmul4_grouped(void *device, const kbit_matmul4_grouped_args *args,
                                kbit_call *call) {
    const matmul_params params = {FORWARD_FIELDS(args), WEIGHT_FIELDS(args), .groups = args->groups,
                                  .offsets = args->offsets};
    return gpu_multiply(device, &params, call);
}

kbit_status gpu_matmul4_grouped_backward(void *device,
                                         const kbit_matmul4_grouped_backward_args *args,
                                         kbit_call *call) {
    const matmul_params params = {BACKWARD_FIELDS(args), WEIGHT_FIELDS(args),
                                  .groups = args->groups, .offsets = args->offsets};
    return gpu_multiply(device, &params, call);
}
