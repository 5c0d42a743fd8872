/* Launches of the tile kernels. */
#include "backends/gpu/plan.h"
#include "backends/cuda/extents.h"
#include "backends/cuda/groups/plan.h"
#include "backends/cuda/tile/choice.h"

enum {
    MOST_INT8_EXTENT = 1 << 26, /* the kernels count in ints */
    SPARE_WORKSPACE = 60 << 20, /* what an op may want beyond the size of its activations */
    SPLIT_RESIDENT = 64,
};

static cuda_grid grid_of(const tile_kernel *kernel, int64_t blocks, int splits) {
    return (cuda_grid){.function = kernel->function,
                       .blocks = (uint32_t)blocks,
                       .threads = TILE_THREADS,
                       .shared_bytes = (uint32_t)kernel->shared_bytes,
                       .cluster = (uint32_t)splits};
}

static kbit_status load_list(cuda_device *device, const tile_kernel *kernel, int tier) {
    for (; kernel->function; kernel++) {
        const kbit_status status = cuda_load_kernel(device, kernel->function, kernel->shared_bytes);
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
    return KBIT_OK;
}

kbit_status tile_prepare(cuda_device *device) {
    kbit_status status = cuda_load_kernel(device, split_f32_kernel, 0);
    for (int tier = CUDA_TIER_MMA; tier < device->tier_count; tier++)
        for (const tile_kernel *const *list = tile_lists_of(tier); *list && !status; list++)
            status = load_list(device, *list, tier);
    return status;
}

static tile_source source_of(const void *base, int64_t rows, int64_t row_bytes, int64_t pitch) {
    return (tile_source){
        .base = base, .pitch = pitch, .rows = (int32_t)rows, .row_bytes = (int32_t)row_bytes};
}

static kbit_status map_source(const cuda_device *device, const tile_source *source, int box_rows,
                              int box_bytes, CUtensorMap *map) {
    const cuda_boxes boxes = {.base = source->base,
                              .extent = {(uint64_t)source->row_bytes, (uint64_t)source->rows},
                              .pitch = {(uint64_t)source->pitch},
                              .box = {(uint32_t)box_bytes, (uint32_t)box_rows}};
    return cuda_map_boxes(device, &boxes, map);
}

static kbit_status map_term(const cuda_device *device, tile_params *params) {
    const matmul_params *p = &params->product;
    const int64_t rank_bytes = 2 * (int64_t)p->rank;
    const tile_source low = source_of(p->low, p->m, rank_bytes, 2 * p->ld_low);
    const tile_source adapter =
        source_of(p->adapter, p->transposed ? p->rank : p->width,
                  p->transposed ? 2 * p->width : rank_bytes, 2 * p->ld_adapter);
    const kbit_status status =
        map_source(device, &low, params->tile_rows, TILE_ROW_BYTES, &params->low);
    if (status != KBIT_OK)
        return status;
    return map_source(device, &adapter, p->transposed ? TILE_TERM_RANK : TILE_WIDTH,
                      p->transposed ? TILE_ROW_BYTES : 2 * TILE_TERM_RANK, &params->adapter);
}

static kbit_status launch(cuda_device *device, const tile_problem *problem, tile_params *params,
                          const tile_launch *choice, float *relay, const kbit_call *call) {
    const tile_kernel *kernel = choice->kernel;
    /* Rows are spread evenly, because TMA is slow to fill in those past the last. */
    const int64_t row_tiles = gpu_divide_up(problem->m, kernel->height);
    params->tile_rows = (int32_t)(problem->groups ? gpu_min(problem->m, kernel->height)
                                                  : gpu_divide_up(problem->m, row_tiles));
    if (call->tier >= CUDA_TIER_WGMMA) {
        kbit_status status =
            map_source(device, &params->x, params->tile_rows, TILE_ROW_BYTES, &params->x.map);
        if (status == KBIT_OK)
            status = map_source(device, &params->w, kernel->w_box_rows, kernel->w_box_bytes,
                                &params->w.map);
        if (status == KBIT_OK && params->term_stages)
            status = map_term(device, params);
        if (status != KBIT_OK)
            return status;
    }
    const uint32_t step_shift = gpu_log2(TILE_STEP_K);
    params->scales =
        cuda_cut_layout(problem->scales, step_shift, kernel->takes_runs ? step_shift : 0);
    params->first_column_tile += params->column_tiles;
    params->column_tiles = (int32_t)choice->column_tiles;
    params->stages = (int32_t)gpu_divide_up(problem->k, kernel->stage_k);
    params->splits = (int32_t)choice->cut.splits;
    params->cut = stream_k_params_of(&choice->cut, relay);
    const cuda_grid grid = grid_of(kernel, choice->cut.blocks, params->splits);
    const int64_t groups = gpu_max(problem->groups, 1);
    kbit_status status = KBIT_OK;
    for (int64_t first = 0; first < groups && status == KBIT_OK; first += RANGE_MOST_GROUPS) {
        params->range = groups_range(params->range.offsets, problem->m, groups, first);
        status = cuda_launch(device, &grid, params, call->stream);
    }
    return status;
}

static kbit_status decline_problem(const cuda_device *device) {
    return gpu_decline(&device->gpu, "the tile kernel", "none takes this format, or so many tiles");
}

/* The relay takes no more than the decoded weights would, nor than `spare` bytes. */
static tile_choice choose_with_relay(const cuda_device *device, tile_problem problem, int64_t spare,
                                     kbit_call *call) {
    problem.most_relay_bytes = problem.groups ? 0 : gpu_min(spare, 2 * problem.width * problem.k);
    tile_choice choice = tile_choose(device, &problem, call->tier);
    if (!choice.main.cut.relay_sums)
        return choice;
    choice.relay = gpu_want_workspace(call, stream_k_relay_bytes(&choice.main.cut));
    problem.most_relay_bytes = 0;
    return choice.relay ? choice : tile_choose(device, &problem, call->tier);
}

static kbit_status multiply(cuda_device *device, const tile_problem *problem,
                            const tile_choice *choice, tile_params *params, kbit_call *call) {
    if (!choice->main.kernel)
        return decline_problem(device);
    call->kernel = stream_k_name(&choice->main.cut, &choice->main.kernel->names);
    if (call->query)
        return KBIT_OK;
    params->width = (int32_t)problem->width;
    params->constant_weights = (call->flags & KBIT_EXEC_CONSTANT_WEIGHTS) != 0;
    const kbit_status status = launch(device, problem, params, &choice->main, choice->relay, call);
    return status == KBIT_OK && choice->rest.kernel
               ? launch(device, problem, params, &choice->rest, NULL, call)
               : status;
}

static kbit_status multiply_4bit(cuda_device *device, const tile_problem *problem,
                                 const tile_choice *choice, const matmul_params *product,
                                 const tile_source *x, kbit_call *call) {
    const int64_t row_bytes = cuda_row_bytes(product);
    tile_params params = {
        .x = *x,
        .w = source_of(product->weight.codes, cuda_stored_rows(product), row_bytes, row_bytes),
        .product = *product,
        .range = {.offsets = product->offsets},
        .term_stages = (int32_t)gpu_divide_up(product->rank, TILE_TERM_RANK),
        .fine_scales =
            (int32_t)gpu_max(gpu_log2(TILE_STEP_K) - (int64_t)problem->scales.span_shift, 0),
    };
    return multiply(device, problem, choice, &params, call);
}

/* The terms take half as much room again as x, so a very large x is done in two halves. */
static kbit_status multiply_f32(cuda_device *device, tile_problem problem, matmul_params product,
                                kbit_call *call) {
    if (!tile_choose(device, &problem, call->tier).main.kernel)
        return decline_problem(device);
    const int64_t m = product.m;
    const int64_t steps = gpu_divide_up(product.k, TILE_STEP_K);
    const int64_t pitch = steps * TILE_F32_TERMS * TILE_ROW_BYTES;
    const int64_t allowed =
        SPARE_WORKSPACE + m * (product.k + product.width) * (int64_t)sizeof(float);
    const int64_t rows = m * pitch > allowed && !problem.groups ? gpu_divide_up(m, 2) : m;
    if (rows * pitch > allowed)
        return gpu_decline(&device->gpu, "the tile kernel", "f32 would need too much workspace");
    void *terms = gpu_want_workspace(call, rows * pitch);
    tile_choice choice =
        choose_with_relay(device, problem, rows < m ? 0 : allowed - m * pitch, call);
    if (!terms)
        return gpu_decline(&device->gpu, "the tile kernel", "f32 needs workspace");
    kbit_status status = KBIT_OK;
    for (int64_t first = 0; first < m && status == KBIT_OK; first += rows) {
        problem.m = gpu_min(rows, m - first);
        if (rows < m)
            choice = tile_choose(device, &problem, call->tier);
        const split_params split = {(const float *)product.x + first * product.ld_x,
                                    terms,
                                    problem.m,
                                    product.k,
                                    product.ld_x,
                                    steps};
        const int64_t blocks = gpu_divide_up(problem.m * steps * TILE_STEP_K / 8, GPU_GROUP);
        const cuda_grid grid = {
            .function = split_f32_kernel,
            .blocks =
                (uint32_t)gpu_min(blocks, (int64_t)device->gpu.compute_units * SPLIT_RESIDENT),
            .threads = GPU_GROUP,
        };
        if (!call->query)
            status = cuda_launch(device, &grid, &split, call->stream);
        const tile_source x = source_of(terms, problem.m, pitch, pitch);
        if (status == KBIT_OK)
            status = multiply_4bit(device, &problem, &choice, &product, &x, call);
        product.y = (float *)product.y + problem.m * product.ld_y;
    }
    return status;
}

kbit_status tile_matmul4(cuda_device *device, const matmul_params *product, kbit_call *call) {
    const tile_problem problem = {
        .op = (product->transposed ? TILE_BACKWARD_F32 : TILE_FORWARD_F32) + product->dtype -
              KBIT_F32,
        .product = product,
        .scales = cuda_scale_layout(product),
        .m = product->m,
        .width = product->width,
        .k = product->k,
        .groups = product->offsets ? product->groups : 0,
    };
    if (!cuda_counts_in_ints(product))
        return gpu_decline(&device->gpu, "the tile kernel", "a size is too large");
    if (product->dtype == KBIT_F32)
        return multiply_f32(device, problem, *product, call);
    const tile_source x = source_of(product->x, product->m, 2 * product->k, 2 * product->ld_x);
    const tile_choice choice = choose_with_relay(device, problem, SPARE_WORKSPACE, call);
    return multiply_4bit(device, &problem, &choice, product, &x, call);
}

kbit_status tile_int8(cuda_device *device, const int8_product_params *product, kbit_call *call) {
    const tile_problem problem = {
        .op = TILE_INT8, .m = product->m, .width = product->n, .k = product->k};
    if (gpu_max(product->m, product->n) > MOST_INT8_EXTENT || product->ld_codes > INT32_MAX ||
        product->ld_w > INT32_MAX)
        return gpu_decline(&device->gpu, "the tile kernel", "a size is too large");
    tile_params params = {
        .x = source_of(product->x_codes, product->m, product->k, product->ld_codes),
        .w = source_of(product->w, product->n, product->k, product->ld_w),
        .int8 = *product,
    };
    const tile_choice choice = tile_choose(device, &problem, call->tier);
    return multiply(device, &problem, &choice, &params, call);
}
