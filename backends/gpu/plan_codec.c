/* Launches of the blockwise codecs. */
#include "backends/gpu/plan.h"

enum {
    /* Few enough groups to spread the cost of their tables, and enough to even out the tail. */
    SMALL_TABLE_RESIDENT = 64,
    SEARCH_TABLE_RESIDENT = 4 * GPU_CODEC_RESIDENT,
    SCALES_PER_SUM = 8192, /* one group adds up this many in about the time of a launch */
    SUM_RESIDENT = 2,
    WIDE_TEAM_BLOCK = 1024, /* odd block sizes from here on get a whole group each */
};

static void set_encoder(quantize4_params *params, const encoder4 *encoder) {
    const float *thresholds = encoder->thresholds;
    const uint32_t count = encoder->threshold_count;
    params->has_sign_bit = encoder->has_sign_bit;
    params->codes_by_rank = encoder->codes_by_rank;
    params->zero_code = encoder->zero_code;
    uint32_t rank = 0;
    for (int bucket = 0; bucket < RANK_BUCKETS; bucket++) {
        /* A little below the bucket's edge, for rounding. Thresholds are 1.17 buckets apart. */
        const float start = ((float)bucket - RANK_BUCKETS_PER_UNIT - 0.51F) / RANK_BUCKETS_PER_UNIT;
        while (rank < count && thresholds[rank] < start)
            rank++;
        params->rank[bucket] = rank;
        params->threshold[bucket] = rank < count ? thresholds[rank] : INFINITY;
    }
}

static kbit_status launch_quantize4(gpu_device *device, const kbit_quantize4_args *args,
                                    const kbit_call *call, uint8_t *codes, float *absmax) {
    quantize4_params params = {
        .input = args->input,
        .codes = codes,
        .absmax = absmax,
        .count = args->count,
        .block_shift = gpu_log2(args->block_size),
    };
    set_encoder(&params, format_of(args->type)->encoder);
    GPU_LAUNCH(device, call, gpu_for_dtype(GPU_KERNEL_quantize4_f32, args->dtype),
               gpu_divide_up(args->count, GPU_TILE), SMALL_TABLE_RESIDENT, &params);
    return KBIT_OK;
}

/* Writes the nested offset and the count of non-finite blocks, where they are asked for. */
static kbit_status sum_scales(gpu_device *device, const kbit_quantize4_args *args,
                              const kbit_call *call, const float *absmax, int64_t blocks,
                              absmax_sum *partials, int64_t partial_count) {
    absmax_sum_params params = {
        .absmax = absmax,
        .count = blocks,
        .blocks = blocks,
        .mean = args->absmax ? NULL : args->nested_offset,
        .nonfinite = args->nonfinite_blocks,
    };
    if (partials) {
        params.partials_out = partials;
        GPU_LAUNCH(device, call, GPU_KERNEL_absmax_sum, partial_count, SUM_RESIDENT, &params);
        params.count = 0;
        params.partials_out = NULL;
        params.partials = partials;
        params.partial_count = partial_count;
    }
    GPU_LAUNCH(device, call, GPU_KERNEL_absmax_sum, 1, 1, &params);
    return KBIT_OK;
}

/* Without workspace the plain scales wait in an output: among the codes, which take at least 16
 * bytes a block and are written by a second pass, or for one block in its nested absmax. */
static float *borrow_scale_space(const kbit_quantize4_args *args, int64_t blocks) {
    if (blocks <= 1)
        return args->nested_absmax;
    return (float *)(args->codes + (-(uintptr_t)args->codes & (sizeof(float) - 1)));
}

kbit_status gpu_quantize4(void *device, const kbit_quantize4_args *args, kbit_call *call) {
    gpu_device *gpu = device;
    const int64_t blocks = gpu_divide_up(args->count, args->block_size);
    const bool nested = !args->absmax && args->nested_offset;
    const bool summed = nested || args->nonfinite_blocks;
    const int64_t partial_count =
        gpu_min(gpu_divide_up(blocks, SCALES_PER_SUM), (int64_t)gpu->compute_units * SUM_RESIDENT);
    float *absmax =
        nested ? gpu_want_workspace(call, blocks * (int64_t)sizeof(float)) : args->absmax;
    absmax_sum *partials = NULL;
    if (summed && partial_count > 1)
        partials = gpu_want_workspace(call, partial_count * (int64_t)sizeof *partials);
    const bool two_passes = nested && blocks > 0 && !gpu_has_workspace(call);
    if (two_passes)
        absmax = borrow_scale_space(args, blocks);
    call->kernel = two_passes ? "quantize4_two_pass" : "quantize4";

    kbit_status status = launch_quantize4(gpu, args, call, two_passes ? NULL : args->codes, absmax);
    if (status == KBIT_OK && summed)
        status = sum_scales(gpu, args, call, absmax, blocks, partials, partial_count);
    if (status != KBIT_OK || !nested)
        return status;
    const codec8_params nesting = {
        .codebook = gpu_codebook_params(gpu->nesting_codebook),
        .values = absmax,
        .codes = args->scale_codes,
        .absmax = args->nested_absmax,
        .offset = args->nested_offset,
        .count = blocks,
        .block_shift = gpu_log2(KBIT_NESTED_BLOCK),
    };
    GPU_LAUNCH(gpu, call, GPU_KERNEL_nest_scales, gpu_divide_up(blocks, GPU_TILE),
               SEARCH_TABLE_RESIDENT, &nesting);
    return two_passes ? launch_quantize4(gpu, args, call, args->codes, NULL) : KBIT_OK;
}

kbit_status gpu_dequantize4(void *device, const kbit_dequantize4_args *args, kbit_call *call) {
    const dequantize4_params params = {
        .weight = gpu_weight_params(args->weight, args->weight->row_length),
        .output = args->output,
        .first = args->first,
        .count = args->count,
    };
    const bool packed = IS_PACKED(params.weight);
    call->kernel = packed ? "dequantize4_packed" : "dequantize4";
    GPU_LAUNCH(
        device, call,
        gpu_for_dtype(packed ? GPU_KERNEL_dequantize4_packed_f32 : GPU_KERNEL_dequantize4_f32,
                      args->dtype),
        gpu_divide_up(args->count, GPU_DECODE_TILE), GPU_ANY_RESIDENT, &params);
    return KBIT_OK;
}

static uint32_t regular_block_shift(int64_t block_size) {
    const bool regular =
        block_size >= GPU_RUN && block_size <= GPU_TILE && (block_size & (block_size - 1)) == 0;
    return regular ? gpu_log2(block_size) : 0;
}

kbit_status gpu_quantize8(void *device, const kbit_quantize8_args *args, kbit_call *call) {
    const codec8_params params = {
        .codebook = gpu_codebook_params(args->codebook->state),
        .values = (void *)args->input,
        .codes = args->codes,
        .absmax = args->absmax,
        .count = args->count,
        .block_size = args->block_size,
        .block_shift = regular_block_shift(args->block_size),
        .team = args->block_size < WIDE_TEAM_BLOCK ? GPU_TEAM : GPU_GROUP,
        .dtype = args->dtype,
    };
    if (params.block_shift) {
        call->kernel = "quantize8";
        GPU_LAUNCH(device, call, gpu_for_dtype(GPU_KERNEL_quantize8_f32, args->dtype),
                   gpu_divide_up(args->count, GPU_TILE), SEARCH_TABLE_RESIDENT, &params);
    } else {
        const int64_t blocks = gpu_divide_up(args->count, args->block_size);
        call->kernel = "quantize8_any";
        GPU_LAUNCH(device, call, GPU_KERNEL_quantize8_any,
                   gpu_divide_up(blocks, GPU_GROUP / params.team), SEARCH_TABLE_RESIDENT, &params);
    }
    return KBIT_OK;
}

kbit_status gpu_dequantize8(void *device, const kbit_dequantize8_args *args, kbit_call *call) {
    const codec8_params params = {
        .codebook = gpu_codebook_params(args->codebook->state),
        .values = args->output,
        .codes = (uint8_t *)args->codes,
        .absmax = (float *)args->absmax,
        .count = args->count,
        .block_size = args->block_size,
        .block_shift = regular_block_shift(args->block_size),
        .dtype = args->dtype,
    };
    if (params.block_shift) {
        call->kernel = "dequantize8";
        GPU_LAUNCH(device, call, gpu_for_dtype(GPU_KERNEL_dequantize8_f32, args->dtype),
                   gpu_divide_up(args->count, GPU_DECODE_TILE), GPU_ANY_RESIDENT, &params);
    } else {
        call->kernel = "dequantize8_any";
        GPU_LAUNCH(device, call, GPU_KERNEL_dequantize8_any, gpu_divide_up(args->count, GPU_GROUP),
                   SMALL_TABLE_RESIDENT, &params);
    }
    return KBIT_OK;
}
