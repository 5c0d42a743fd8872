/* Which family of tuned kernels takes a product, and the self-test that lets a tier run. */
#include "backends/cuda/device.h"
#include "backends/cuda/tile/params.h"
#include "backends/gpu/self_test.h"

enum {
    /* With more rows in the average group, a tile beats decoding the weights for every eight. */
    GEMV_GROUP_ROWS = 10,
    GEMV_GROUP_ROWS_BESIDE_WGMMA = 5,
    PORTABLE_F32_ROWS = 8,
    INT8_GEMV_ROWS = 32,
    INT8_TILE_ROWS = 64,
    MOST_FUSED_RANK = 256, /* each 16 take a stage, so past this a dense product is faster */
};

kbit_status cuda_load_tuned_kernels(cuda_device *device) {
    kbit_status status = direct_prepare(device);
    if (status == KBIT_OK)
        status = imma_prepare(device);
    if (status == KBIT_OK && device->tier_count > CUDA_TIER_MMA)
        status = gemv_prepare(device);
    if (status == KBIT_OK && device->tier_count > CUDA_TIER_MMA)
        status = tile_prepare(device);
    if (status == KBIT_OK && device->tier_count > CUDA_TIER_WGMMA)
        status = slab_prepare(device);
    return status;
}

static bool suits_direct_gemv(const matmul_params *product, int tier) {
    const int rows = tier == CUDA_TIER_WGMMA ? GEMV_GROUP_ROWS_BESIDE_WGMMA : GEMV_GROUP_ROWS;
    if (product->offsets)
        return product->m <= rows * product->groups;
    /* The other GEMV needs Ampere, and takes only the flat formats. */
    return product->m <= BATCH_ROWS &&
           (tier == CUDA_TIER_TURING || !cuda_takes_traits(FLAT_TRAITS, product));
}

/* For the second batch of rows, the GEMM is faster if it has its workspace. */
static bool gemm_beats_gemv(const matmul_params *product, int tier) {
    return tier == CUDA_TIER_MMA && !product->offsets && cuda_takes_traits(FLAT_TRAITS, product) &&
           product->m > BATCH_ROWS && product->m <= 2 * (int64_t)BATCH_ROWS;
}

/* A tile splits x into terms, which takes workspace, and multiplies at least 32 rows six times. */
static bool portable_beats_tile(const matmul_params *product) {
    return product->dtype == KBIT_F32 && !product->transposed && !product->offsets &&
           product->m <= PORTABLE_F32_ROWS;
}

static kbit_status matmul4_in_tier(gpu_device *gpu, const matmul_params *product, kbit_call *call) {
    cuda_device *device = (cuda_device *)gpu;
    const int tier = call->tier;
    const size_t wanted_before = call->workspace_wanted;
    kbit_status status = KBIT_ERROR_UNSUPPORTED;
    if (tier == CUDA_TIER_WGMMA)
        status = slab_matmul4(device, product, 1, call);
    if (status == KBIT_ERROR_UNSUPPORTED && suits_direct_gemv(product, tier))
        status = direct_gemv(device, product, call);
    if (status == KBIT_ERROR_UNSUPPORTED && gemm_beats_gemv(product, tier))
        status = direct_gemm(device, product, true, call);
    if (status == KBIT_ERROR_UNSUPPORTED && tier >= CUDA_TIER_MMA)
        status = gemv_matmul4(device, product, call);
    if (status == KBIT_ERROR_UNSUPPORTED && tier < CUDA_TIER_WGMMA) {
        call->workspace_wanted = wanted_before;
        status = direct_gemm(device, product, false, call);
    }
    if (status != KBIT_ERROR_UNSUPPORTED)
        return status;
    if (tier < CUDA_TIER_MMA)
        return gpu_decline(gpu, "Turing's kernel",
                           "it takes only the forward product in f16, with aligned blocks");
    if (portable_beats_tile(product))
        return gpu_decline(gpu, "the tile kernel", "the portable one is faster for so few rows");
    status = tile_matmul4(device, product, call);
    /* Such as blocks of 16 in rows that end inside a step. */
    if (status == KBIT_ERROR_UNSUPPORTED && tier == CUDA_TIER_WGMMA)
        status = direct_gemm(device, product, false, call);
    return status;
}

/* The GEMV reads x again for every few columns, but it fills a GPU that tiles leave mostly idle. */
static bool int8_gemv_beats_tile(const gpu_device *gpu, const int8_product_params *product) {
    const int64_t tiles =
        gpu_divide_up(product->m, INT8_TILE_ROWS) * gpu_divide_up(product->n, TILE_WIDTH);
    return product->m <= INT8_GEMV_ROWS || 4 * tiles <= gpu->compute_units;
}

static kbit_status int8_in_tier(gpu_device *gpu, const int8_product_params *product,
                                kbit_call *call) {
    cuda_device *device = (cuda_device *)gpu;
    const int tier = call->tier;
    kbit_status status = KBIT_ERROR_UNSUPPORTED;
    if (tier == CUDA_TIER_TURING || (tier == CUDA_TIER_MMA && int8_gemv_beats_tile(gpu, product)))
        status = imma_int8(device, product, call);
    return status == KBIT_ERROR_UNSUPPORTED && tier >= CUDA_TIER_MMA
               ? tile_int8(device, product, call)
               : status;
}

/* The self-test has no offsets, so no other trial reaches this kernel above Turing's tier. */
static kbit_status grouped_gemv(gpu_device *gpu, const matmul_params *product, kbit_call *call) {
    return direct_gemv((cuda_device *)gpu, product, call);
}

/* Nor is its weight wide enough for int8 to reach the tile below Hopper's tier. */
static kbit_status int8_tile(gpu_device *gpu, const int8_product_params *product, kbit_call *call) {
    return tile_int8((cuda_device *)gpu, product, call);
}

kbit_status cuda_self_test(cuda_device *device) {
    static const gpu_family families[] = {
        {"turing", matmul4_in_tier, int8_in_tier, CUDA_TIER_TURING, {3, 13, 150}},
        {"mma", matmul4_in_tier, int8_tile, CUDA_TIER_MMA, {1, 13, 60, 150}},
        {"mma", grouped_gemv, int8_in_tier, CUDA_TIER_MMA, {11}},
        {"wgmma", matmul4_in_tier, int8_in_tier, CUDA_TIER_WGMMA, {1, 13, 30, 150}},
    };
    for (int tier = 0; tier < device->tier_count; tier++)
        device->is_usable[tier] = true;
    for (size_t i = 0; i < sizeof families / sizeof *families; i++) {
        const gpu_family *family = &families[i];
        if (!device->is_usable[family->tier])
            continue;
        const kbit_status status =
            gpu_self_test(&device->gpu, device->id, family, &device->is_usable[family->tier]);
        if (status != KBIT_OK)
            return status;
        /* Hopper's tier has no GEMV of its own. */
        device->is_usable[CUDA_TIER_WGMMA] &= device->is_usable[CUDA_TIER_MMA];
    }
    return KBIT_OK;
}

/* The call as the kernels see it: in the highest tier that it allows and that passed. */
static kbit_call in_usable_tier(const gpu_device *gpu, const kbit_call *call) {
    kbit_call lowered = *call;
    while (lowered.tier > CUDA_TIER_PORTABLE &&
           !((const cuda_device *)gpu)->is_usable[lowered.tier])
        lowered.tier--;
    return lowered;
}

static kbit_status report(kbit_call *call, const kbit_call *lowered, kbit_status status) {
    call->kernel = lowered->kernel;
    call->workspace_wanted = lowered->workspace_wanted;
    return status;
}

static kbit_status decline_alignment(const gpu_device *gpu) {
    return gpu_decline(gpu, "the tensor core kernel",
                       "rows of x and of the weights must start on 16 bytes");
}

static bool is_aligned(const matmul_params *product) {
    return gpu_is_aligned(product->x, 16) && gpu_is_aligned(product->weight.codes, 16) &&
           product->ld_x % (product->dtype == KBIT_F32 ? 4 : 8) == 0 && product->ld_w % 32 == 0 &&
           product->k > 0;
}

/* Whether any tuned kernel could take it. */
static kbit_status check_operands(const gpu_device *gpu, const matmul_params *product) {
    if (!is_aligned(product))
        return decline_alignment(gpu);
    if (cuda_scale_layout(product).span_shift < LEAST_SPAN_SHIFT)
        return gpu_decline(gpu, "the tensor core kernel",
                           "blocks must hold a multiple of 16 values");
    return KBIT_OK;
}

kbit_status cuda_matmul4(gpu_device *gpu, const matmul_params *product, kbit_call *call) {
    kbit_call lowered = in_usable_tier(gpu, call);
    if (lowered.tier < CUDA_TIER_TURING || check_operands(gpu, product) != KBIT_OK)
        return KBIT_ERROR_UNSUPPORTED;
    return report(call, &lowered, matmul4_in_tier(gpu, product, &lowered));
}

static bool suits_tma(const void *matrix, int64_t ld) {
    return gpu_is_aligned(matrix, 16) && ld % 8 == 0 && ld <= INT32_MAX;
}

kbit_status cuda_matmul4_low_rank(gpu_device *gpu, const matmul_params *product, kbit_call *call) {
    kbit_call lowered = in_usable_tier(gpu, call);
    if (lowered.tier < CUDA_TIER_WGMMA || product->dtype == KBIT_F32 ||
        product->rank > MOST_FUSED_RANK || check_operands(gpu, product) != KBIT_OK)
        return KBIT_ERROR_UNSUPPORTED;
    if (!suits_tma(product->low, product->ld_low) ||
        !suits_tma(product->adapter, product->ld_adapter))
        return gpu_decline(gpu, "the tile kernel",
                           "rows of the low-rank term must start on 16 bytes");
    return report(call, &lowered, tile_matmul4((cuda_device *)gpu, product, &lowered));
}

kbit_status cuda_matmul4_multi(gpu_device *gpu, const matmul_params *products, int count,
                               kbit_call *call) {
    kbit_call lowered = in_usable_tier(gpu, call);
    if (lowered.tier < CUDA_TIER_WGMMA)
        return KBIT_ERROR_UNSUPPORTED;
    for (int i = 0; i < count; i++)
        if (products[i].rank || check_operands(gpu, &products[i]) != KBIT_OK)
            return KBIT_ERROR_UNSUPPORTED;
    return report(call, &lowered, slab_matmul4((cuda_device *)gpu, products, count, &lowered));
}

kbit_status cuda_int8_product(gpu_device *gpu, const int8_product_params *product,
                              kbit_call *call) {
    if (!gpu_is_aligned(product->x_codes, 16) || !gpu_is_aligned(product->w, 16) ||
        product->ld_codes % 16 || product->ld_w % 16 || product->k == 0)
        return decline_alignment(gpu);
    kbit_call lowered = in_usable_tier(gpu, call);
    if (lowered.tier < CUDA_TIER_TURING)
        return KBIT_ERROR_UNSUPPORTED;
    return report(call, &lowered, int8_in_tier(gpu, product, &lowered));
}
