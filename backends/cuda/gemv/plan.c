/* Launches of the GEMV kernels. */
#include "backends/cuda/device.h"
#include "backends/cuda/gemv/params.h"
#include "backends/cuda/weights/traits.h"

enum {
    MOST_BLOCK_VALUES = 1 << 30, /* the kernel counts a block's weights in an int */
    SHARED_BYTES_FOR_MOST_WARPS = 160 << 10,
    SUM_SHARE = 6, /* the partial sums get this fraction of the shared memory */
    WARP_THREADS = 32,
    SMALLEST_SUM_SHIFT = 4,
    LARGEST_SUM_SHIFT = 7,
};

kbit_status gemv_prepare(cuda_device *device) {
    kbit_status status = KBIT_OK;
    for (const gemv_kernel *kernel = gemv_kernels; kernel->function && !status; kernel++)
        status = cuda_load_kernel(device, kernel->function, device->shared_bytes);
    return status;
}

static const gemv_kernel *kernel_for(const matmul_params *product) {
    const gemv_kernel *kernel = gemv_kernels;
    while (kernel->function && (kernel->dtype != product->dtype || kernel->x_rows < product->m))
        kernel++;
    return kernel;
}

static int64_t sum_bytes(int64_t warps, int64_t x_rows, uint32_t shift) {
    return warps * x_rows * ((1 << shift) + GEMV_SUM_PADDING) * (int64_t)sizeof(float);
}

static int64_t scale_bytes(const matmul_params *product, int64_t units) {
    const int64_t values = units * GEMV_UNIT * product->k;
    /* A block's scales are read in whole runs, from the start of one. */
    const int64_t scales = (values >> product->weight.block_shift) + 3 * (int64_t)GEMV_SCALE_RUN;
    return (product->dtype == KBIT_F32 ? 4 : 2) * GEMV_SCALE_POSITION(scales);
}

kbit_status gemv_matmul4(cuda_device *device, const matmul_params *product, kbit_call *call) {
    const gemv_kernel *kernel = kernel_for(product);
    if (!kernel->function || product->transposed || product->offsets ||
        !cuda_takes_traits(FLAT_TRAITS, product))
        return KBIT_ERROR_UNSUPPORTED;

    const int64_t warps =
        device->shared_bytes >= SHARED_BYTES_FOR_MOST_WARPS ? GEMV_MOST_WARPS : GEMV_MOST_WARPS / 2;
    gemv_params params = {
        .product = *product,
        .sum_shift = LARGEST_SUM_SHIFT,
        .constant_weights = (call->flags & KBIT_EXEC_CONSTANT_WEIGHTS) != 0,
    };
    while (params.sum_shift > SMALLEST_SUM_SHIFT &&
           sum_bytes(warps, product->m, params.sum_shift) > device->shared_bytes / SUM_SHARE)
        params.sum_shift--;
    params.scales_at = (uint32_t)(GEMV_TABLE_BYTES + warps * GEMV_RING * GEMV_PIECE_BYTES +
                                  sum_bytes(warps, product->m, params.sum_shift));

    /* One block per multiprocessor, unless its scales would not fit. */
    const int64_t units = gpu_divide_up(product->width, GEMV_UNIT);
    int64_t share = gpu_divide_up(units, device->gpu.compute_units);
    while (params.scales_at + scale_bytes(product, share) > device->shared_bytes ||
           share * GEMV_UNIT * product->k > MOST_BLOCK_VALUES) {
        if (share == 1)
            return gpu_decline(&device->gpu, kernel->name, "the rows are too long");
        share = gpu_divide_up(share, 2);
    }
    params.units_per_block = (uint32_t)share;

    call->kernel = kernel->name;
    if (call->query)
        return KBIT_OK;
    const cuda_grid grid = {
        .function = kernel->function,
        .blocks = (uint32_t)gpu_divide_up(units, share),
        .threads = (uint32_t)warps * WARP_THREADS,
        .shared_bytes = (uint32_t)(params.scales_at + scale_bytes(product, share)),
    };
    return cuda_launch(device, &grid, &params, call->stream);
}
