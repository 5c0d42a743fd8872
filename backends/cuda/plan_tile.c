/* Launches of the tile kernels. A small model of their time picks the height of the tiles and how
 * many blocks split the depth. */
#include <float.h>

#include "backends/cuda/device.h"

enum {
    /* The kernels count in ints. */
    MOST_EXTENT = 1 << 26,
    MOST_STORED_ROWS = 1 << 30,
    MOST_TILES = 1 << 30,
    MOST_GROUPED_ROWS = 1 << 24,
};
#define MOST_WEIGHTS 0x1p36

typedef struct {
    tile_op op;
    int64_t m, width, depth;
    int64_t groups; /* 0 without offsets */
} tile_problem;

typedef struct {
    const tile_kernel *kernel;
    int splits;
    int64_t blocks;
} tile_choice;

static const tile_kernel *kernels_of(int tier) {
#ifdef CUDA_HAS_WGMMA
    if (tier >= CUDA_TIER_WGMMA)
        return wgmma_tile_kernels;
#endif
    (void)tier;
    return mma_tile_kernels;
}

static cuda_grid grid_of(const tile_kernel *kernel, int64_t blocks, int splits) {
    return (cuda_grid){.function = kernel->function,
                       .blocks = (uint32_t)blocks,
                       .threads = TILE_THREADS,
                       .shared_bytes = (uint32_t)kernel->shared_bytes,
                       .cluster = (uint32_t)splits};
}

kbit_status tile_prepare(cuda_device *device) {
    for (int tier = CUDA_TIER_MMA; tier < device->tier_count; tier++) {
        for (const tile_kernel *kernel = kernels_of(tier); kernel->function; kernel++) {
            const kbit_status status =
                cuda_load_kernel(device, kernel->function, kernel->shared_bytes);
            if (status != KBIT_OK)
                return status;
            int *clusters = device->resident_clusters[kernel->resident - 1];
            if (tier < CUDA_TIER_WGMMA || clusters[2])
                continue;
            for (int splits = 2; splits <= TILE_MOST_SPLITS; splits++) {
                const cuda_grid grid = grid_of(kernel, splits, splits);
                clusters[splits] = cuda_resident_clusters(&grid);
            }
        }
    }
    return KBIT_OK;
}

/* The host cannot see the offsets, so it expects rows spread at random over the groups. */
static int64_t likely_row_tiles(const tile_problem *problem, int height) {
    if (!problem->groups)
        return gpu_divide_up(problem->m, height);
    const double used = (double)gpu_min(problem->groups, problem->m);
    const double rows = (double)problem->m / used;
    const double few = ceil(fmax(rows - sqrt(rows), 1) / height);
    const double many = ceil((rows + 2 * sqrt(rows)) / height);
    return (int64_t)(used * (few + many) / 2);
}

static int64_t most_row_tiles(const tile_problem *problem, int height) {
    return problem->groups ? gpu_min(problem->m, problem->groups + problem->m / height)
                           : gpu_divide_up(problem->m, height);
}

/* Cycles of a multiprocessor, fitted on an H100. A step of 128 bytes of x is bound by the tensor
 * cores in a high tile, and by decoding or reading the weights in a low one. */
static double estimate(const cuda_device *device, const tile_problem *problem,
                       const tile_kernel *kernel, int64_t tiles, int splits) {
    const double height = kernel->height;
    const bool int8 = problem->op == TILE_INT8;
    const double step =
        int8 ? fmax(700 + 2 * height, 4.4 * height) : fmax(250 + 2.7 * height, 4.2 * height);
    const double steps = ceil((double)problem->depth / (int8 ? 128 : 64) / splits);
    const double ending = 600 + 12 * height + (splits > 1 ? 1500 + 16 * height : 0);
    const double blocks = (double)gpu_divide_up(tiles * splits, device->gpu.compute_units);
    /* A block built to share its multiprocessor cannot keep it busy alone. */
    return fmax(blocks, kernel->resident > 1 ? 1.3 : 1) * steps * step +
           ceil(blocks / kernel->resident) * ending;
}

static tile_choice choose(const cuda_device *device, const tile_problem *problem, int tier) {
    const int64_t column_tiles = gpu_divide_up(problem->width, TILE_WIDTH);
    const int most_splits = tier >= CUDA_TIER_WGMMA ? TILE_MOST_SPLITS : 1;
    tile_choice best = {0};
    double best_time = DBL_MAX;
    for (const tile_kernel *kernel = kernels_of(tier); kernel->function; kernel++) {
        const int64_t most_tiles = most_row_tiles(problem, kernel->height) * column_tiles;
        if (kernel->op != problem->op || most_tiles > MOST_TILES)
            continue;
        const int64_t tiles = likely_row_tiles(problem, kernel->height) * column_tiles;
        const int64_t resident = (int64_t)device->gpu.compute_units * kernel->resident;
        for (int splits = 1; splits <= most_splits; splits++) {
            /* A split block takes one tile, so all the clusters must run at once. */
            if (splits > 1 &&
                (most_tiles > device->resident_clusters[kernel->resident - 1][splits] ||
                 (int64_t)splits * kernel->stage_depth > problem->depth))
                break;
            const double time = estimate(device, problem, kernel, tiles, splits);
            if (time < best_time) {
                best_time = time;
                best =
                    (tile_choice){kernel, splits,
                                  splits > 1 ? most_tiles * splits : gpu_min(most_tiles, resident)};
            }
        }
    }
    return best;
}

static bool map_source(const cuda_device *device, tile_source *source, int box_rows,
                       int box_bytes) {
    const cuuint64_t extent[] = {(cuuint64_t)source->row_bytes, (cuuint64_t)source->rows};
    const cuuint64_t pitch = (cuuint64_t)source->pitch;
    const cuuint32_t box[] = {(cuuint32_t)box_bytes, (cuuint32_t)box_rows};
    const cuuint32_t unit_strides[] = {1, 1};
    const CUtensorMapSwizzle swizzle = box_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                       : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                         : CU_TENSOR_MAP_SWIZZLE_32B;
    return device->driver.encode_tensor_map(&source->map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2,
                                            (void *)source->base, extent, &pitch, box, unit_strides,
                                            CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                            CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

static kbit_status launch(cuda_device *device, const tile_problem *problem, tile_params *params,
                          kbit_call *call) {
    const tile_choice choice = choose(device, problem, call->tier);
    if (!choice.kernel)
        return gpu_decline(&device->gpu, "the tile kernel", "the product has too many tiles");
    const tile_kernel *kernel = choice.kernel;
    if (call->tier >= CUDA_TIER_WGMMA) {
        CUcontext previous = cuda_enter(device);
        const bool mapped = map_source(device, &params->x, kernel->height, TILE_ROW_BYTES) &&
                            map_source(device, &params->w, kernel->w_box_rows, kernel->w_box_bytes);
        cuda_leave(device, previous);
        if (!mapped)
            return gpu_decline(&device->gpu, "the tile kernel",
                               "the copy engine refuses an operand");
    }
    call->kernel = choice.splits > 1 ? kernel->split_name : kernel->name;
    if (call->query)
        return KBIT_OK;
    params->m = (int32_t)problem->m;
    params->width = (int32_t)problem->width;
    params->groups = (int32_t)problem->groups;
    params->stages = (int32_t)gpu_divide_up(problem->depth, kernel->stage_depth);
    params->splits = choice.splits;
    /* With offsets, nothing can start before they are read. */
    params->constant_weights = (call->flags & KBIT_EXEC_CONSTANT_WEIGHTS) && !problem->groups;
    const cuda_grid grid = grid_of(kernel, choice.blocks, choice.splits);
    return cuda_launch(device, &grid, params, call->stream);
}

static tile_source source_of(const void *base, int64_t rows, int64_t row_bytes, int64_t pitch) {
    return (tile_source){
        .base = base, .pitch = pitch, .rows = (int32_t)rows, .row_bytes = (int32_t)row_bytes};
}

static bool too_large(const tile_problem *problem) {
    return problem->m > (problem->groups ? MOST_GROUPED_ROWS : MOST_EXTENT) ||
           problem->width > MOST_EXTENT || problem->depth > MOST_EXTENT ||
           problem->groups > TILE_MOST_GROUPS;
}

kbit_status tile_matmul4(cuda_device *device, const matmul_params *product, kbit_call *call) {
    const tile_problem problem = {
        .op = (product->transposed ? TILE_BACKWARD_F16 : TILE_FORWARD_F16) + product->dtype -
              KBIT_F16,
        .m = product->m,
        .width = product->width,
        .depth = product->depth,
        .groups = product->offsets ? product->groups : 0,
    };
    const int64_t rows = product->groups * (product->transposed ? product->depth : product->width);
    if (too_large(&problem) || rows > MOST_STORED_ROWS ||
        (double)rows * (double)product->ld_w > MOST_WEIGHTS)
        return gpu_decline(&device->gpu, "the tile kernel",
                           "a size or the group count is too large");
    tile_params params = {
        .x = source_of(product->x, product->m, 2 * product->depth, 2 * product->ld_x),
        .w = source_of(product->weight.codes, rows, product->ld_w / 2, product->ld_w / 2),
        .product = *product,
        .offsets = product->offsets,
        .fine_scales = product->weight.block_shift < 6 || product->ld_w % 64 != 0,
    };
    return launch(device, &problem, &params, call);
}

kbit_status tile_int8(cuda_device *device, const int8_product_params *product, kbit_call *call) {
    const tile_problem problem = {
        .op = TILE_INT8, .m = product->m, .width = product->n, .depth = product->k};
    if (too_large(&problem))
        return gpu_decline(&device->gpu, "the tile kernel", "a size is too large");
    tile_params params = {
        .x = source_of(product->x_codes, product->m, product->k, product->ld_codes),
        .w = source_of(product->w, product->n, product->k, product->ld_w),
        .int8 = *product,
    };
    return launch(device, &problem, &params, call);
}
