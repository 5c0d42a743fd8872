/* Launches of kernels/dot.h and kernels/matrix.h, which take one group for each tile. */
#include "backends/gpu/self_test.h"
#include "backends/hip/device.h"

enum {
    /* In rows of x per group of weights. Each batch of the dot kernels decodes the weights anew. */
    DOT_ROWS_BEFORE_MATRIX = DOT_BATCH,
    DOT_ROWS_BEFORE_PORTABLE = 8 * DOT_BATCH,
    MOST_SHORT_TILE_ROWS = 3 * SHORT_TILE_ROWS,
    MOST_K = 1 << 30,                    /* the kernels count along a row in 32 bits */
    MOST_GROUPS = INT32_MAX / GPU_GROUP, /* and so does the grid, in threads */
};

/* The kernel for a call, before its type is added, and the tile that a group makes. */
typedef struct {
    const char *name, *packed_name;
    int kernel;
    int64_t rows, columns;
} tiling;

#define TILE_NAMES(name) name, name "_packed"

static kbit_status launch(gpu_device *device, kbit_call *call, tiling tile, int64_t row_slots,
                          int64_t width, const void *params, size_t params_size) {
    const int64_t columns = gpu_divide_up(width, tile.columns);
    if (row_slots > MOST_GROUPS / columns)
        return gpu_decline(device, tile.name, "the result has too many tiles");
    call->kernel = tile.name;
    if (call->query)
        return KBIT_OK;
    return hip_launch((hip_device *)device, tile.kernel, (uint32_t)(row_slots * columns), params,
                      params_size, call->stream);
}

static kbit_status launch4(gpu_device *device, const matmul_params *product, kbit_call *call,
                           tiling tile) {
    if (product->dtype == KBIT_F32)
        return gpu_decline(device, tile.name, "it has no exact f32 product");
    if (!gpu_is_aligned(product->x, CHUNK_BYTES) ||
        !gpu_is_aligned(product->weight.codes, CHUNK_BYTES) || product->ld_w % CHUNK_CODES ||
        2 * product->ld_x % CHUNK_BYTES || 2 * product->k % CHUNK_BYTES || product->k > MOST_K)
        return gpu_decline(device, tile.name, "rows of x and of the weights must fill 16 bytes");
    if (IS_PACKED(product->weight)) {
        if (!product->weight.exact_reciprocal)
            return gpu_decline(device, tile.name, "blocks must be multiples of 16, or whole rows");
        tile.name = tile.packed_name;
        tile.kernel += TO_PACKED_KERNEL;
    }
    tile.kernel += product->dtype - KBIT_F16;
    return launch(device, call, tile, ROW_TILE_SLOTS(product, tile.rows), product->width, product,
                  sizeof *product);
}

static kbit_status launch8(gpu_device *device, const int8_product_params *product, kbit_call *call,
                           tiling tile) {
    if (!gpu_is_aligned(product->x_codes, CHUNK_BYTES) ||
        !gpu_is_aligned(product->w, CHUNK_BYTES) || product->ld_codes % CHUNK_BYTES ||
        product->ld_w % CHUNK_BYTES || product->k % CHUNK_BYTES)
        return gpu_decline(device, tile.name, "rows of x and of the weights must fill 16 bytes");
    return launch(device, call, tile, gpu_divide_up(product->m, tile.rows), product->n, product,
                  sizeof *product);
}

static int64_t rows_per_group(const matmul_params *product) {
    return gpu_divide_up(product->m, product->groups > 0 ? product->groups : 1);
}

static int64_t dot_columns(const gpu_device *device) {
    return (int64_t)DOT_WAVE_COLUMNS * (GPU_GROUP / ((const hip_device *)device)->code->wave_size);
}

static kbit_status dot_matmul4(gpu_device *device, const matmul_params *product, kbit_call *call) {
    if (product->transposed)
        return KBIT_ERROR_UNSUPPORTED;
    /* Decoding these to 16 bits would take as many instructions as the portable GEMV needs. */
    if (product->weight.traits & TRAITS_OF_BYTE_CODES)
        return gpu_decline(device, "the dot kernel", "it takes no 8-bit codes");
    const tiling single = {TILE_NAMES("dot_single"), HIP_KERNEL_dot_single_f16, 1,
                           dot_columns(device)};
    const tiling batch = {TILE_NAMES("dot_batch"), HIP_KERNEL_dot_batch_f16, DOT_BATCH,
                          dot_columns(device)};
    return launch4(device, product, call, rows_per_group(product) == 1 ? single : batch);
}

static kbit_status dot_int8(gpu_device *device, const int8_product_params *product,
                            kbit_call *call) {
    return launch8(device, product, call,
                   (tiling){"dot_int8", NULL, HIP_KERNEL_dot_int8, DOT_BATCH, dot_columns(device)});
}

static tiling matrix_tiling(int64_t rows, int short_kernel, int tall_kernel) {
    if (rows <= MOST_SHORT_TILE_ROWS)
        return (tiling){TILE_NAMES("matrix_short"), short_kernel, SHORT_TILE_ROWS,
                        SHORT_TILE_COLUMNS};
    return (tiling){TILE_NAMES("matrix_tall"), tall_kernel, TALL_TILE_ROWS, TALL_TILE_COLUMNS};
}

static kbit_status matrix_matmul4(gpu_device *device, const matmul_params *product,
                                  kbit_call *call) {
    return launch4(device, product, call,
                   matrix_tiling(rows_per_group(product), HIP_KERNEL_matrix_short_f16,
                                 HIP_KERNEL_matrix_tall_f16));
}

static kbit_status matrix_int8(gpu_device *device, const int8_product_params *product,
                               kbit_call *call) {
    return launch8(
        device, product, call,
        matrix_tiling(product->m, HIP_KERNEL_matrix_short_int8, HIP_KERNEL_matrix_tall_int8));
}

kbit_status tuned_prepare(hip_device *device) {
    static const gpu_family dot = {"dot", dot_matmul4, dot_int8, HIP_TIER_DOT, {1, DOT_BATCH + 1}};
    static const gpu_family matrix = {
        "matrix", matrix_matmul4, matrix_int8, HIP_TIER_MATRIX, {SHORT_TILE_ROWS, TALL_TILE_ROWS}};
    const kbit_status status =
        gpu_self_test(&device->gpu, device->id, &dot, &device->passed_self_test[HIP_TIER_DOT]);
    if (status != KBIT_OK || !device->code->has_matrix_kernels)
        return status;
    return gpu_self_test(&device->gpu, device->id, &matrix,
                         &device->passed_self_test[HIP_TIER_MATRIX]);
}

static bool may_use(const gpu_device *device, const kbit_call *call, int tier) {
    return call->tier >= tier && ((const hip_device *)device)->passed_self_test[tier];
}

static bool prefers_dot(const gpu_device *device, const kbit_call *call, int64_t rows) {
    const bool has_matrix = may_use(device, call, HIP_TIER_MATRIX);
    return may_use(device, call, HIP_TIER_DOT) &&
           rows <= (has_matrix ? DOT_ROWS_BEFORE_MATRIX : DOT_ROWS_BEFORE_PORTABLE);
}

kbit_status tuned_matmul4(gpu_device *device, const matmul_params *product, kbit_call *call) {
    if (!product->transposed && prefers_dot(device, call, rows_per_group(product)))
        return dot_matmul4(device, product, call);
    return may_use(device, call, HIP_TIER_MATRIX) ? matrix_matmul4(device, product, call)
                                                  : KBIT_ERROR_UNSUPPORTED;
}

bool tuned_gains_from_rounding(gpu_device *device, const matmul_params *product,
                               const kbit_call *call) {
    return may_use(device, call, HIP_TIER_MATRIX) && ((hip_device *)device)->code->has_fast_int8 &&
           gpu_outweighs_rounding(product);
}

kbit_status tuned_int8(gpu_device *device, const int8_product_params *product, kbit_call *call) {
    if (prefers_dot(device, call, product->m))
        return dot_int8(device, product, call);
    return may_use(device, call, HIP_TIER_MATRIX) ? matrix_int8(device, product, call)
                                                  : KBIT_ERROR_UNSUPPORTED;
}
