/* Launches of the int8 GEMV on tensor cores. */
#include "backends/gpu/plan.h"
#include "backends/cuda/device.h"
#include "backends/cuda/imma/params.h"

enum { WARP = 32 };

kbit_status imma_prepare(cuda_device *device) {
    kbit_status status = KBIT_OK;
    for (const imma_kernel *kernel = imma_kernels; kernel->function && !status; kernel++)
        status = cuda_load_kernel(device, kernel->function, 0);
    return status;
}

/* Each warp adds its sums to the block's, so there are only as many as fill the GPU. */
static uint32_t warps_for(const cuda_device *device, int64_t blocks) {
    uint32_t warps = IMMA_MOST_WARPS;
    while (warps > IMMA_FEWEST_WARPS &&
           blocks * warps / 2 >= (int64_t)device->gpu.compute_units * IMMA_MOST_WARPS)
        warps /= 2;
    return warps;
}

kbit_status imma_int8(cuda_device *device, const int8_product_params *product, kbit_call *call) {
    const imma_kernel *kernel = imma_kernels;
    while (kernel->height < product->m && kernel[1].function)
        kernel++;
    const int64_t blocks =
        gpu_divide_up(product->m, kernel->height) * gpu_divide_up(product->n, IMMA_WIDTH);
    if (product->k % 16 || product->rank || blocks > INT32_MAX)
        return gpu_decline(&device->gpu, "the int8 GEMV",
                           "it needs K to be a multiple of 16, and adds no low-rank term");
    call->kernel = kernel->name;
    if (call->query)
        return KBIT_OK;
    const cuda_grid grid = {.function = kernel->function,
                            .blocks = (uint32_t)blocks,
                            .threads = warps_for(device, blocks) * WARP};
    return cuda_launch(device, &grid, product, call->stream);
}
