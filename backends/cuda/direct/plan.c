/* Launches of the direct kernels. */
#include "backends/cuda/groups/plan.h"
#include "backends/cuda/device.h"
#include "backends/cuda/direct/params.h"
#include "backends/cuda/extents.h"
#include "backends/cuda/stream_k/plan.h"
#include "backends/gpu/plan.h"

enum {
    MOST_TEAM_WARPS = 8,
    MOST_TILES = 1 << 30,
    FRAGMENT_VALUES = 16 * 16, /* the weights of one mma */
};

/* Cycles of a multiprocessor, fitted on an H100. */
static const double BLOCK_CYCLES = 4500, BLOCK_CYCLES_PER_ROW = 35;
static const double FRAGMENT_CYCLES = 10; /* beside those of its mma */
static const double RELAY_CYCLES = 4000, COLLECTED_SUMS_PER_CYCLE = 8;

/* Those of the one reader that takes the product, or 0. A lane has two scales for 4-bit codes, if
 * one load fetches both, and otherwise one. */
static uint32_t reader_traits(const matmul_params *product) {
    const scale_layout scales = cuda_scale_layout(product);
    const bool has_one_span = scales.span_shift >= DIRECT_PIECE_SHIFT;
    if (cuda_takes_traits(FLAT_TRAITS, product))
        return FLAT_TRAITS;
    if (cuda_takes_traits(CUDA_BYTE_TRAITS, product))
        return has_one_span ? CUDA_BYTE_TRAITS : 0;
    return has_one_span || scales.run_shift ? DIRECT_ROW_TRAITS : 0;
}

static bool is_for(const direct_kernel *kernel, const matmul_params *product, int tier) {
    return kernel->dtype == product->dtype && kernel->for_turing == (tier == CUDA_TIER_TURING) &&
           kernel->traits == reader_traits(product);
}

static kbit_status load_kernels(const cuda_device *device, const direct_kernel *kernel) {
    kbit_status status = KBIT_OK;
    for (; kernel->function && !status; kernel++)
        if (kernel->for_turing || device->tier_count > CUDA_TIER_MMA)
            status = cuda_load_kernel(device, kernel->function, kernel->shared_bytes);
    return status;
}

kbit_status direct_prepare(cuda_device *device) {
    const kbit_status status = load_kernels(device, direct_gemv_kernels);
    return status == KBIT_OK ? load_kernels(device, direct_gemm_kernels) : status;
}

static direct_params params_of(const matmul_params *product) {
    const scale_layout scales = cuda_scale_layout(product);
    return (direct_params){.product = *product,
                           .steps = (int32_t)gpu_divide_up(product->k, DIRECT_STEP_K),
                           .scales =
                               cuda_cut_layout(scales, DIRECT_PIECE_SHIFT, DIRECT_PIECE_SHIFT),
                           .fine_scales = scales.span_shift <= DIRECT_PIECE_SHIFT};
}

static cuda_grid grid_of(const direct_kernel *kernel, int64_t blocks) {
    return (cuda_grid){.function = kernel->function,
                       .blocks = (uint32_t)blocks,
                       .threads = (uint32_t)kernel->threads,
                       .shared_bytes = (uint32_t)kernel->shared_bytes};
}

/* Larger teams even out the work, but each item costs a little beside its pairs of steps. Where
 * the count of items is a guess, the last round is taken to be half full. */
static int32_t team_size(const cuda_device *device, int64_t items, bool is_guess, int64_t pairs) {
    const double item_cost = 0.15;
    int32_t best = 1;
    double least = INFINITY;
    for (int32_t size = 1; size <= MOST_TEAM_WARPS && size <= pairs; size *= 2) {
        const double share = (double)items * size / device->gpu.compute_units / DIRECT_GEMV_WARPS;
        const double rounds = is_guess ? fmax(share + 0.5, 1) : ceil(share);
        const double cost = rounds * ((double)gpu_divide_up(pairs, size) + item_cost);
        if (cost < least) {
            least = cost;
            best = size;
        }
    }
    return best;
}

kbit_status direct_gemv(cuda_device *device, const matmul_params *product, kbit_call *call) {
    const direct_kernel *kernel = direct_gemv_kernels;
    while (kernel->function && !is_for(kernel, product, call->tier))
        kernel++;
    if (!kernel->function || product->transposed || !cuda_counts_in_ints(product))
        return KBIT_ERROR_UNSUPPORTED;
    const int64_t groups = product->offsets ? product->groups : 0;
    const int64_t column_tiles = gpu_divide_up(product->width, kernel->width);
    const int64_t most_row_tiles = groups_most_row_tiles(product->m, groups, kernel->height);
    if (most_row_tiles > RANGE_MOST_ROW_TILES || most_row_tiles * column_tiles > MOST_TILES)
        return KBIT_ERROR_UNSUPPORTED;

    direct_params params = params_of(product);
    const int64_t items = groups_likely_row_tiles(product->m, groups, kernel->height) *
                          column_tiles / (1 + (product->groups - 1) / RANGE_MOST_GROUPS);
    params.splits = team_size(device, items, groups > 0, gpu_divide_up(params.steps, 2));
    call->kernel = params.splits > 1 ? kernel->names.split : kernel->names.whole;
    if (call->query)
        return KBIT_OK;
    const cuda_grid grid =
        grid_of(kernel, gpu_min(most_row_tiles * column_tiles, device->gpu.compute_units));
    kbit_status status = KBIT_OK;
    for (int64_t first = 0; first < product->groups && !status; first += RANGE_MOST_GROUPS) {
        params.range = groups_range(product->offsets, product->m, product->groups, first);
        status = cuda_launch(device, &grid, &params, call->stream);
    }
    return status;
}

typedef struct {
    const direct_kernel *kernel; /* NULL: none can take the product */
    stream_k_cut cut;
    double cycles;
} gemm_choice;

/* Cycles for one mma.sync of 16 x 8 x 16. Graphics chips sum in f32 at a quarter of the rate. */
static double mma_cycles(const cuda_device *device) {
    const int major = device->architecture / 10;
    return device->architecture == 80 || major == 9 || major == 10 ? 1.7 : 8;
}

static double estimate(const cuda_device *device, const matmul_params *product,
                       const gemm_choice *choice) {
    const direct_kernel *kernel = choice->kernel;
    const stream_k_cut *cut = &choice->cut;
    const int64_t groups = product->offsets ? product->groups : 0;
    const int64_t units = device->gpu.compute_units;
    const int64_t tiles = groups_likely_row_tiles(product->m, groups, kernel->height) *
                          gpu_divide_up(product->width, kernel->width);
    const int64_t stage_k = (int64_t)kernel->stage_steps * DIRECT_STEP_K;
    const int64_t stages = gpu_divide_up(product->k, stage_k);
    const double fragment = FRAGMENT_CYCLES + mma_cycles(device) * kernel->height / BATCH_ROWS;
    const double stage = (double)(stage_k * kernel->width) / FRAGMENT_VALUES * fragment;
    const double part = BLOCK_CYCLES + BLOCK_CYCLES_PER_ROW * kernel->height;
    const double waves = (double)gpu_divide_up(tiles, units);
    if (!cut->relay_sums)
        return waves * ((double)stages * stage + part);
    const int64_t collected = (cut->blocks - 1) / tiles * cut->relay_sums;
    /* Unless its share lies in one tile, a block has one more part. */
    const double beside = cut->blocks % tiles ? part : RELAY_CYCLES;
    return (double)gpu_divide_up(tiles * stages, cut->blocks) * stage + waves * part + beside +
           (double)collected / COLLECTED_SUMS_PER_CYCLE;
}

static gemm_choice choose(const cuda_device *device, const matmul_params *product, int tier,
                          bool may_relay) {
    const int64_t units = device->gpu.compute_units;
    gemm_choice best = {0};
    for (const direct_kernel *kernel = direct_gemm_kernels; kernel->function; kernel++) {
        const int64_t tiles =
            ROW_TILE_SLOTS(product, kernel->height) * gpu_divide_up(product->width, kernel->width);
        if (!is_for(kernel, product, tier) || tiles > MOST_TILES)
            continue;
        const int64_t stages =
            gpu_divide_up(product->k, (int64_t)kernel->stage_steps * DIRECT_STEP_K);
        const int64_t sums = (int64_t)kernel->height * kernel->width;
        stream_k_cut cuts[STREAM_K_MOST_SPLITS + 1] = {stream_k_whole(tiles, tiles)};
        if (may_relay)
            cuts[1] = stream_k_relayed(tiles, stages, units, sums);
        for (int splits = 2; may_relay && splits <= gpu_min(STREAM_K_MOST_SPLITS, units / tiles);
             splits++)
            cuts[splits] = stream_k_relayed(tiles, stages, tiles * splits, sums);
        for (int i = 0; i <= STREAM_K_MOST_SPLITS; i++) {
            gemm_choice choice = {kernel, cuts[i], 0};
            if (!choice.cut.blocks)
                continue;
            choice.cycles = estimate(device, product, &choice);
            if (!best.kernel || choice.cycles < best.cycles)
                best = choice;
        }
    }
    return best;
}

kbit_status direct_gemm(cuda_device *device, const matmul_params *product, bool only_at_best,
                        kbit_call *call) {
    if (product->transposed || !cuda_counts_in_ints(product))
        return KBIT_ERROR_UNSUPPORTED;
    gemm_choice choice = choose(device, product, call->tier, !product->offsets);
    const int64_t bytes = stream_k_relay_bytes(&choice.cut);
    float *relay = bytes ? gpu_want_workspace(call, bytes) : NULL;
    if (bytes && !relay)
        choice = only_at_best ? (gemm_choice){0} : choose(device, product, call->tier, false);
    const direct_kernel *kernel = choice.kernel;
    if (!kernel)
        return KBIT_ERROR_UNSUPPORTED;
    call->kernel = stream_k_name(&choice.cut, &kernel->names);
    if (call->query)
        return KBIT_OK;

    direct_params params = params_of(product);
    params.row_tiles = (int32_t)ROW_TILE_SLOTS(product, kernel->height);
    params.tiles = params.row_tiles * (int32_t)gpu_divide_up(product->width, kernel->width);
    params.cut = stream_k_params_of(&choice.cut, relay);
    const cuda_grid grid = grid_of(kernel, choice.cut.blocks);
    return cuda_launch(device, &grid, &params, call->stream);
}
