/* When int8 activations pay, and the launches of the kernels that round the operands. */
#include "backends/cuda/rounded/plan.h"

#include "backends/cuda/rounded/params.h"

enum {
    WARP = 32,
    TABLE_WARPS = 8, /* that a block needs to build its table */
};

/* What rounding costs on Hopper, in the multiply-adds on which int8 saves as much time. */
static const double WEIGHT_COST = 480, TRANSPOSED_WEIGHT_COST = 850, X_COST = 800,
                    LAUNCH_COST = 3e9;

kbit_status rounded_prepare(cuda_device *device) {
    kbit_status status = KBIT_OK;
    if (device->tier_count <= CUDA_TIER_MMA)
        return status;
    for (int i = 0; i < ROUND_SOURCES && status == KBIT_OK; i++)
        status = cuda_load_kernel(device, round_rows_kernels[i], 0);
    for (int i = 0; i < 2 * ROUND_F16 && status == KBIT_OK; i++)
        status = cuda_load_kernel(device, round_columns_kernels[i / 2][i % 2], 0);
    return status;
}

/* The mma tier's int8 tile makes some 750 multiply-adds a cycle on a multiprocessor. These chips
 * can make at least 1,024 in 16 bits, and the others of that tier at most 512. Hopper comes here
 * only to stand for the others. */
static bool outruns_mma_tile(const cuda_device *device) {
    const int architecture = device->architecture;
    return architecture == 80 || architecture == 87 || (architecture >= 100 && architecture < 120);
}

bool cuda_gains_from_rounding(gpu_device *gpu, const matmul_params *product,
                              const kbit_call *call) {
    if (call->tier < CUDA_TIER_MMA)
        return false;
    if (product->dtype == KBIT_F32)
        return gpu_outweighs_rounding(product);
    if (call->tier < CUDA_TIER_WGMMA)
        return !outruns_mma_tile((cuda_device *)gpu) && gpu_outweighs_rounding(product);
    const double m = (double)product->m, width = (double)product->width, k = (double)product->k;
    const double weight_cost = product->transposed ? TRANSPOSED_WEIGHT_COST : WEIGHT_COST;
    const int launches = product->transposed ? 3 : 2;
    return m * width * k > (weight_cost * width + X_COST * m) * k + launches * LAUNCH_COST;
}

static int source_of(const rounding_params *params) {
    if (params->x)
        return params->dtype == KBIT_F16 ? ROUND_F16 : ROUND_BF16;
    if (params->weight.traits & TRAITS_OF_BYTE_CODES)
        return ROUND_BYTES;
    return IS_PACKED(params->weight) ? ROUND_NIBBLES : ROUND_FLAT;
}

/* A thread loads 16 values at once, and they have one scale. */
static bool has_whole_runs(const rounding_params *params) {
    if (params->length % GPU_RUN)
        return false;
    if (params->x)
        return params->dtype != KBIT_F32 && gpu_is_aligned(params->x, 16) && params->ld % 8 == 0;
    return params->weight.exact_reciprocal && gpu_is_aligned(params->weight.codes, 16) &&
           params->ld % GPU_RUN == 0;
}

static kbit_status round_rows(const cuda_device *device, rounding_params params,
                              const kbit_call *call) {
    params.bands = (uint32_t)gpu_divide_up(params.length, ROUND_WARP_VALUES);
    /* As few teams as take the same number of turns, so that all multiprocessors finish together.
     */
    const int64_t each = gpu_divide_up(params.lines, device->gpu.compute_units);
    const int64_t turns =
        gpu_divide_up(each, gpu_min(ROUND_MOST_WARPS / params.bands, ROUND_MOST_TEAMS));
    const int64_t teams =
        gpu_max(gpu_divide_up(each, turns), gpu_divide_up(TABLE_WARPS, params.bands));
    const int64_t warps = teams * params.bands;
    const int64_t resident = device->gpu.compute_units * (ROUND_MOST_WARPS / warps);
    const cuda_grid grid = {
        .function = round_rows_kernels[source_of(&params)],
        .blocks = (uint32_t)gpu_min(gpu_divide_up(params.lines, teams), resident),
        .threads = (uint32_t)(warps * WARP),
    };
    return cuda_launch(device, &grid, &params, call->stream);
}

static kbit_status round_columns(const cuda_device *device, rounding_params params,
                                 const kbit_call *call) {
    /* A warp for each band of each strip, and as many as run at once. */
    const int64_t strips = gpu_divide_up(params.lines, ROUNDING_STRIP);
    const int64_t resident =
        (int64_t)device->gpu.compute_units * ROUND_COLUMN_RESIDENT * ROUND_COLUMN_WARPS;
    params.bands = (uint32_t)gpu_min(gpu_min(gpu_max(resident / strips, 1), ROUNDING_MOST_BANDS),
                                     params.ld_codes / ROTATION);
    cuda_grid grid = {
        .blocks = (uint32_t)gpu_divide_up(strips * params.bands, ROUND_COLUMN_WARPS),
        .threads = ROUND_COLUMN_WARPS * WARP,
    };
    kbit_status status = KBIT_OK;
    for (int measures = 1; measures >= 0 && status == KBIT_OK; measures--) {
        grid.function = round_columns_kernels[source_of(&params)][measures];
        status = cuda_launch(device, &grid, &params, call->stream);
    }
    return status;
}

kbit_status cuda_round_lines(gpu_device *gpu, const rounding_params *params, kbit_call *call) {
    if (!has_whole_runs(params))
        return gpu_decline(gpu, "rounded_int8_mma",
                           "it takes aligned runs of 16 values, and no f32");
    if (!params->transposed && params->length > (int64_t)ROUND_MOST_WARPS * ROUND_WARP_VALUES)
        return gpu_decline(gpu, "rounded_int8_mma", "a row does not fit in a block's registers");
    call->kernel = "rounded_int8_mma";
    if (call->query)
        return KBIT_OK;
    return (params->transposed ? round_columns : round_rows)((cuda_device *)gpu, *params, call);
}
