/* Launches of the floating-point products, which all become one matmul_params. */
#include "backends/gpu/plan.h"

/* Above this many rows, decoding a tile once beats decoding it for every batch. */
enum { GEMV_MOST_ROWS = 4 * GEMV_BATCH };

static kbit_status multiply_tuned(gpu_device *device, const matmul_params *params,
                                  kbit_call *call) {
    if (params->weight.traits & ~device->backend->matmul4_traits)
        return gpu_decline(device, "each tuned kernel", "none takes weights of this format");
    return device->backend->matmul4(device, params, call);
}

kbit_status gpu_multiply(gpu_device *device, const matmul_params *params, kbit_call *call) {
    if (!params->is_dense && call->tier > 0 && device->backend->matmul4) {
        const kbit_status status = multiply_tuned(device, params, call);
        if (status != KBIT_ERROR_UNSUPPORTED)
            return status;
    }
    if (!params->is_dense && !params->transposed && !params->offsets &&
        params->m <= GEMV_MOST_ROWS) {
        const bool single = params->m == 1;
        call->kernel = single ? "gemv4_single" : "gemv4_batch";
        GPU_LAUNCH(device, call, single ? GPU_KERNEL_gemv4_single : GPU_KERNEL_gemv4_batch,
                   gpu_divide_up(params->m, GEMV_BATCH) * gpu_divide_up(params->width, GEMV_ROWS),
                   GPU_ANY_RESIDENT, params);
    } else {
        call->kernel = "matmul_tile";
        GPU_LAUNCH(device, call, GPU_KERNEL_matmul_tile,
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
#define WEIGHT_FIELDS(args) .weight = gpu_weight_params((args)->weight), .ld_w = (args)->k

kbit_status gpu_matmul(void *device, const kbit_matmul_args *args, kbit_call *call) {
    const matmul_params params = {FORWARD_FIELDS(args),
                                  .is_dense = 1,
                                  .dense = args->w,
                                  .ld_w = args->ld_w,
                                  .transposed = args->layout == KBIT_LAYOUT_KN,
                                  .groups = args->groups ? args->groups : 1,
                                  .offsets = args->offsets};
    return gpu_multiply(device, &params, call);
}

kbit_status gpu_matmul4(void *device, const kbit_matmul4_args *args, kbit_call *call) {
    const matmul_params params = {FORWARD_FIELDS(args), WEIGHT_FIELDS(args), .groups = 1};
    return gpu_multiply(device, &params, call);
}

kbit_status gpu_matmul4_backward(void *device, const kbit_matmul4_backward_args *args,
                                 kbit_call *call) {
    const matmul_params params = {BACKWARD_FIELDS(args), WEIGHT_FIELDS(args), .groups = 1};
    return gpu_multiply(device, &params, call);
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
