#include "backends/cuda/tile/choice.h"

#include "backends/cuda/groups/plan.h"

enum { MOST_TILES = 1 << 30 };

/* Cycles of a multiprocessor, fitted on an H100. */
static const double LAUNCH_CYCLES = 6000;
/* The next kernel starts early and takes some of the places that two blocks can share. */
static const double CLUSTER_LOAD = 0.85;
/* A GPU that is all at work lowers its clock, and the relay takes workspace. */
static const double RELAY_HANDICAP = 1.03;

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
static double step_cycles(const tile_kernel *kernel, int tier, bool paired) {
    const tile_op op = kernel->op;
    const double height = kernel->height;
    if (op == TILE_INT8)
        return fmax(700 + 2 * height, 4.4 * height);
    if (op == TILE_FORWARD_F32 || op == TILE_BACKWARD_F32)
        return 500 + 24 * height;
    if (tier < CUDA_TIER_WGMMA)
        return 100 + 20 * height;
    if (paired)
        return 310 + 3.3 * height;
    return (kernel->stage_k > TILE_STEP_K ? 290 : 350) + 2.6 * height;
}

static double adding_cycles(const stream_k_cut *cut, int64_t tiles, double height) {
    if (!cut->relay_sums)
        return cut->splits > 1 ? 2000 + 300 * (double)cut->splits + 25 * height : 0;
    const double others = (double)gpu_divide_up(cut->blocks, tiles) - (cut->blocks > tiles);
    /* Unless its share lies in one tile, a block both hands sums over and collects them. */
    return (2500 + (24 + 7 * others) * height) * (cut->blocks % tiles ? 1.6 : 1);
}

static double estimate(const cuda_device *device, const tile_problem *problem, int tier,
                       const tile_launch *launch, int64_t tiles) {
    const tile_kernel *kernel = launch->kernel;
    const stream_k_cut *cut = &launch->cut;
    const int64_t step_k = problem->op == TILE_INT8 ? TILE_ROW_BYTES : TILE_STEP_K;
    const int64_t units = device->gpu.compute_units;
    const int64_t parts = cut->relay_sums ? cut->blocks : tiles * cut->splits;
    const double steps = (double)gpu_divide_up(gpu_divide_up(problem->k, step_k) * tiles, parts);
    const double ending = 600 + 8.0 * kernel->height + adding_cycles(cut, tiles, kernel->height);
    double blocks = (double)gpu_divide_up(parts, units);
    /* Clusters are packed rather than spread, so some of their blocks share a multiprocessor. */
    if (kernel->resident > 1 && cut->splits > 1 && 2 * parts > units)
        blocks = fmax(blocks, cut->splits > 2 ? 2 : 1.1);
    const bool paired = kernel->resident > 1 && blocks >= 2;
    const double cycles = blocks * steps * step_cycles(kernel, tier, paired) +
                          ceil(blocks / kernel->resident) * ending + LAUNCH_CYCLES;
    return cut->relay_sums ? RELAY_HANDICAP * cycles : cycles;
}

static bool is_better(const tile_launch *launch, const tile_launch *than) {
    return launch->kernel && (!than->kernel || launch->cycles < than->cycles);
}

enum { MOST_CUTS = TILE_MOST_SPLITS + 3 };

/* Returns their count. Some may have no blocks. */
static int list_cuts(const cuda_device *device, const tile_problem *problem, int tier,
                     const tile_kernel *kernel, int64_t tiles, stream_k_cut *cuts) {
    const int64_t units = device->gpu.compute_units, resident = units * kernel->resident;
    const int64_t stages = gpu_divide_up(problem->k, kernel->stage_k);
    const int *clusters = device->resident_clusters[kernel->resident - 1];
    const double load = kernel->resident > 1 ? CLUSTER_LOAD : 1;
    int count = 0;
    cuts[count++] = stream_k_whole(tiles, resident);
    /* A split block takes one tile, so all the clusters must run at once. */
    for (int splits = 2; tier >= CUDA_TIER_WGMMA && splits <= TILE_MOST_SPLITS &&
                         (double)tiles <= clusters[splits] * load;
         splits++)
        cuts[count++] = stream_k_split(tiles, stages, splits);
    if (!problem->most_relay_bytes)
        return count;
    const int64_t sums = (int64_t)kernel->height * TILE_WIDTH;
    cuts[count++] = stream_k_relayed(tiles, stages, resident, sums);
    for (int64_t blocks = units; blocks <= resident; blocks += units)
        if (2 * tiles <= blocks)
            cuts[count++] = stream_k_relayed(
                tiles, stages,
                tiles * gpu_min(blocks / tiles, gpu_min(stages, STREAM_K_MOST_SPLITS)), sums);
    return count;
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
    stream_k_cut cuts[MOST_CUTS];
    const int count = list_cuts(device, problem, tier, kernel, most_tiles, cuts);
    for (int i = 0; i < count; i++) {
        if (!cuts[i].blocks || stream_k_relay_bytes(&cuts[i]) > problem->most_relay_bytes)
            continue;
        tile_launch launch = {.kernel = kernel, .cut = cuts[i], .column_tiles = column_tiles};
        launch.cycles = estimate(device, problem, tier, &launch, tiles);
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
    tile_problem unrelayed = *problem;
    unrelayed.most_relay_bytes = 0;
    for (const tile_kernel *kernel = first; kernel->function; kernel++) {
        if (!is_sibling(kernel, first) || kernel->resident > 1)
            continue;
        const int64_t row_tiles = gpu_divide_up(problem->m, kernel->height);
        const int64_t in_full_waves = row_tiles * column_tiles / units * units / row_tiles;
        if (in_full_waves == 0 || in_full_waves == column_tiles)
            continue;
        tile_choice two = {.main = best_with(device, &unrelayed, tier, kernel, in_full_waves)};
        const double to_beat = best.main.cycles + best.rest.cycles - two.main.cycles;
        const int64_t left = column_tiles - in_full_waves;
        if (!two.main.kernel || to_beat <= LAUNCH_CYCLES)
            continue;
        two.rest = best_launch(device, &unrelayed, tier, first, left);
        if (two.rest.cycles < to_beat)
            best = two;
    }
    return best;
}
