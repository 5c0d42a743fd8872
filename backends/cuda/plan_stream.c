/* Launches of mma_stream.cu. */
#include "backends/cuda/device.h"
#include "backends/cuda/mma_stream.h"

enum {
    /* Up to this many rows of x it beats the tile kernel of the same tier. */
    MOST_ROWS_BEFORE_WGMMA = 8,
    MOST_ROWS_BEFORE_MMA = 32,
    MOST_BLOCK_VALUES = 1 << 30, /* the kernel counts a block's weights in an int */
    PREFETCH_BYTES = 32 << 10,
};

kbit_status stream_prepare(cuda_device *device) {
    kbit_status status = KBIT_OK;
    for (int i = 0; i < 8 && status == KBIT_OK; i++)
        status =
            cuda_load_kernel(device, stream_kernels[i / 4][i / 2 % 2][i % 2], device->shared_bytes);
    return status;
}

static int64_t scale_bytes(const matmul_params *product, int64_t units) {
    const int64_t values = units * STREAM_UNIT * product->depth;
    /* A block's scales are read in whole runs, from the start of one. */
    const int64_t scales = (values >> product->weight.block_shift) + 3 * (int64_t)STREAM_SCALE_RUN;
    return 2 * STREAM_SCALE_POSITION(scales);
}

kbit_status stream_matmul4(cuda_device *device, const matmul_params *product, kbit_call *call) {
    const int most_rows =
        call->tier >= CUDA_TIER_WGMMA ? MOST_ROWS_BEFORE_WGMMA : MOST_ROWS_BEFORE_MMA;
    if (product->transposed || product->offsets || product->m > most_rows)
        return KBIT_ERROR_UNSUPPORTED;

    const int64_t block_rows = product->m > STREAM_BATCH ? 2 * STREAM_BATCH : STREAM_BATCH;
    stream_params params = {
        .product = *product,
        .batches = (uint32_t)gpu_divide_up(product->m, block_rows),
        .sum_rows = (uint32_t)gpu_min(product->m, block_rows),
        .constant_weights = (call->flags & KBIT_EXEC_CONSTANT_WEIGHTS) != 0,
        .prefetch_bytes = PREFETCH_BYTES,
    };
    const int64_t sum_bytes_per_warp = (int64_t)params.sum_rows * STREAM_SUM_PITCH * 4;
    int64_t warps = STREAM_MOST_WARPS;
    if (warps * sum_bytes_per_warp > device->shared_bytes / 2)
        warps /= 2;
    const int64_t fixed_bytes = STREAM_TABLE_BYTES + warps * sum_bytes_per_warp;

    /* One block per multiprocessor, unless its scales would not fit. */
    const int64_t units = gpu_divide_up(product->width, STREAM_UNIT);
    int64_t share = gpu_divide_up(units * params.batches, device->gpu.compute_units);
    while (fixed_bytes + scale_bytes(product, share) > device->shared_bytes ||
           share * STREAM_UNIT * product->depth > MOST_BLOCK_VALUES) {
        if (share == 1)
            return gpu_decline(&device->gpu, "mma_stream", "the rows are too long");
        share = gpu_divide_up(share, 2);
    }
    params.units_per_block = (uint32_t)share;

    call->kernel = "mma_stream";
    if (call->query)
        return KBIT_OK;
    const cuda_grid grid = {
        .function = stream_kernels[product->dtype - KBIT_F16][block_rows > STREAM_BATCH][share > 2],
        .blocks = (uint32_t)gpu_divide_up(units, share) * params.batches,
        .threads = (uint32_t)warps * 32,
        .shared_bytes = (uint32_t)(fixed_bytes + scale_bytes(product, share)),
    };
    return cuda_launch(device, &grid, &params, call->stream);
}
