#include "backends/cuda/tile/choice.h"

#include "backends/cuda/groups/plan.h"

enum { MOST_TILES = 1 << 30 };

/* Cycles of a multiprocessor, fitted on an H100. */
static const double LAUNCH_CYCLES = 6000;
/* The next kernel starts early and takes some of the places that two blocks can share. */
static const double CLUSTER_LOAD = 0.85;

const tile_kernel *const *tile_lists_of(int tier) {
    static const tile_kernel *const mma[] = {mma_tile_kernels, NULL};
#ifdef CUDA_HAS_WGMMA
    static const tile_kernel *const wgmma[] = {wgmma_fine_tile_kernels, wgmma_tile_kernels,
                                               wgmma_packed_tile_kernels, NULL};
    if (tier >= CUDA_TIER_WGMMA)
        return wgmma;
#endif
    (void)tier;
    return mma;
}

static bool takes(const tile_kernel *kernel, const tile_problem *problem) {
    const matmul_params *product = problem->product;
    const scale_layout *scales = &problem->scales;
    const bool has_runs = scales->span_shift == LEAST_SPAN_SHIFT && scales->run_shift == 2;
    const bool fits =
        kernel->takes_runs ? has_runs : kernel->least_span_shift <= (int)scales->span_shift;
    return kernel->op == problem->op && fits &&
           (!product || cuda_takes_traits(kernel->traits, product));
}

/* The others to choose from are its siblings, which follow it in its list. */
static const tile_kernel *first_to_take(const tile_problem *problem, int tier) {
    for (const tile_kernel *const *list = tile_lists_of(tier); *list; list++)
        for (const tile_kernel *kernel = *list; kernel->function; kernel++)
            if (takes(kernel, problem))
                return kernel;
    return NULL;
}

static bool is_sibling(const tile_kernel *kernel, const tile_kernel *first) {
    return kernel->op == first->op && kernel->traits == first->traits;
}

/* A step is bound by the tensor cores in a high tile, and by decoding or reading the weights in a
 * low one. Two blocks on one multiprocessor hide some of each other's latency. */
static double step_cycles(const tile_kernel *kernel, bool paired) {
    const tile_op op = kernel->op;
    const double height = kernel->height;
    if (op == TILE_INT8)
        return fmax(700 + 2 * height, 4.4 * height);
    if (op == TILE_FORWARD_F32 || op == TILE_BACKWARD_F32)
        return 500 + 24 * height;
    if (paired)
        return 310 + 3.3 * height;
    return (kernel->stage_k > TILE_STEP_K ? 290 : 350) + 2.6 * height;
}

static double estimate(const cuda_device *device, const tile_problem *problem,
                       const tile_kernel *kernel, int64_t tiles, int splits) {
    const double height = kernel->height;
    const int64_t step_k = problem->op == TILE_INT8 ? TILE_ROW_BYTES : TILE_STEP_K;
    const double steps = (double)gpu_divide_up(problem->k, step_k * splits);
    const double ending = 600 + 8 * height + (splits > 1 ? 2000 + 300 * splits + 25 * height : 0);
    const int64_t units = device->gpu.compute_units;
    double blocks = (double)gpu_divide_up(tiles * splits, units);
    /* Clusters are packed rather than spread, so some of their blocks share a multiprocessor. */
    if (kernel->resident > 1 && splits > 1 && 2 * tiles * splits > units)
        blocks = fmax(blocks, splits > 2 ? 2 : 1.1);
    const bool paired = kernel->resident > 1 && blocks >= 2;
    return blocks * steps * step_cycles(kernel, paired) + ceil(blocks / kernel->resident) * ending +
           LAUNCH_CYCLES;
}

static bool is_better(const tile_launch *launch, const tile_launch *than) {
    return launch->kernel && (!than->kernel || launch->cycles < than->cycles);
}

static tile_launch best_with(const cuda_device *device, const tile_problem *problem, int tier,
                             const tile_kernel *kernel, int64_t column_tiles) {
    tile_launch best = {0};
    const int64_t row_tiles = groups_most_row_tiles(problem->m, problem->groups, kernel->height);
    const int64_t most_tiles = row_tiles * column_tiles;
    if (most_tiles > MOST_TILES || (problem->groups && row_tiles > RANGE_MOST_ROW_TILES))
        return best;
    const int64_t tiles =
        groups_likely_row_tiles(problem->m, problem->groups, kernel->height) * column_tiles;
    const int64_t resident = (int64_t)device->gpu.compute_units * kernel->resident;
    const int *clusters = device->resident_clusters[kernel->resident - 1];
    for (int splits = 1; splits <= (tier >= CUDA_TIER_WGMMA ? TILE_MOST_SPLITS : 1); splits++) {
        /* A split block takes one tile, so all the clusters must run at once. */
        if (splits > 1 && ((double)most_tiles > (double)clusters[splits] *
                                                    (kernel->resident > 1 ? CLUSTER_LOAD : 1) ||
                           (int64_t)splits * kernel->stage_k > problem->k))
            break;
        const tile_launch launch = {
            .kernel = kernel,
            .splits = splits,
            .blocks = splits > 1 ? most_tiles * splits : gpu_min(most_tiles, resident),
            .column_tiles = column_tiles,
            .cycles = estimate(device, problem, kernel, tiles, splits),
        };
        if (is_better(&launch, &best))
            best = launch;
    }
    return best;
}

static tile_launch best_launch(const cuda_device *device, const tile_problem *problem, int tier,
                               const tile_kernel *first, int64_t column_tiles) {
    tile_launch best = {0};
    for (const tile_kernel *kernel = first; kernel->function; kernel++) {
        if (!is_sibling(kernel, first))
            continue;
        const tile_launch launch = best_with(device, problem, tier, kernel, column_tiles);
        if (is_better(&launch, &best))
            best = launch;
    }
    return best;
}

tile_choice tile_choose(const cuda_device *device, const tile_problem *problem, int tier) {
    const int64_t column_tiles = gpu_divide_up(problem->width, TILE_WIDTH);
    const tile_kernel *first = first_to_take(problem, tier);
    if (!first)
        return (tile_choice){0};
    tile_choice best = {.main = best_launch(device, problem, tier, first, column_tiles)};
    if (problem->groups || !best.main.kernel)
        return best;
    const int64_t units = device->gpu.compute_units;
    for (const tile_kernel *kernel = first; kernel->function; kernel++) {
        if (!is_sibling(kernel, first) || kernel->resident > 1)
            continue;
        const int64_t row_tiles = gpu_divide_up(problem->m, kernel->height);
        const int64_t in_full_waves = row_tiles * column_tiles / units * units / row_tiles;
        if (in_full_waves == 0 || in_full_waves == column_tiles)
            continue;
        const tile_choice two = {
            best_with(device, problem, tier, kernel, in_full_waves),
            best_launch(device, problem, tier, first, column_tiles - in_full_waves)};
        if (two.main.kernel &&
            two.main.cycles + two.rest.cycles < best.main.cycles + best.rest.cycles)
            best = two;
    }
    return best;
}
