/* The 4-bit and 8-bit codecs. */
#include "backends/cpu/ops/ops.h"
#include "common/numerics/codebooks.h"

static nested_terms terms_of(const float *for_each, const float *for_all) {
    return for_each ? (nested_terms){for_each, UINT64_MAX} : (nested_terms){for_all, 0};
}

static const float *aligned_values(const kbit_codebook *codebook) {
    return ((const cpu_codebook *)codebook->state)->values;
}

static kbit_codebook_id standard_scale_codebook(const kbit_weight4 *weight) {
    const weight_format *format = format_of(weight->type);
    if (!(format->traits & TRAIT_BYTE_SCALES) || !weight->nested_codebook)
        return 0;
    const void *given = weight->nested_codebook->values;
    const void *standard = standard_codebooks[format->scale_codebook].values;
    const bool differs = memcmp(given, standard, CODEBOOK8_SIZE * sizeof(float)) != 0;
    return differs ? 0 : format->scale_codebook;
}

cpu_weight4 cpu_weight4_from(const kbit_weight4 *weight, int64_t count) {
    static const float one = 1.0F;
    const float *offset =
        weight->device_nested_offset ? weight->device_nested_offset : &weight->nested_offset;
    cpu_weight4 resolved = {
        .codes = weight->codes,
        .values = weight->codebook->values,
        .scales = weight->scales ? weight->scales : weight->absmax,
        .scale_dtype = weight->scales ? weight->scale_dtype : KBIT_F32,
        .zero_points = weight->zero_points,
        .scale_codes = weight->scale_codes,
        .scale_values = weight->nested_codebook ? aligned_values(weight->nested_codebook) : NULL,
        .scale_codebook = standard_scale_codebook(weight),
        .factors = terms_of(weight->nested_absmax, &one),
        .offsets = terms_of(weight->nested_offsets, offset),
        .traits = weight_traits(weight),
        .block_shift = __builtin_ctzll((unsigned long long)weight->block_size),
        .block_size = weight->block_size,
        .row_length = weight->row_length,
        .row_blocks = ceil_div(weight->row_length, weight->block_size),
    };
    if (weight->factors)
        resolved.factors = (nested_terms){weight->factors, weight->factor_per_row ? UINT64_MAX : 0};
    if (count > 0)
        resolved.blocks = weight4_block_of(&resolved, count - 1).number + 1;
    resolved.blocks_per_value = (double)resolved.row_blocks / (double)max64(weight->row_length, 1);
    return resolved;
}

typedef struct {
    _Alignas(CACHE_LINE) absmax_sum sum;
} thread_sum;

typedef struct {
    const cpu_run *run;
    const kbit_quantize4_args *args;
    int64_t blocks;
    float *absmax;
    thread_sum *sums;
    float offset;
} quantize4_job;

static void quantize4_blocks(const void *context, int64_t first, int64_t end, int thread) {
    const quantize4_job *job = context;
    const kbit_quantize4_args *args = job->args;
    const int64_t start = first * args->block_size;
    job->run->kernels->codec.quantize4(args->codes + start / 2, job->absmax + first,
                                       input_at(args->input, args->dtype, start), args->dtype,
                                       min64(end * args->block_size, args->count) - start,
                                       args->block_size, format_of(args->type)->encoder);
    if (!args->absmax || args->nonfinite_blocks)
        for (int64_t block = first; block < end; block++)
            absmax_sum_add(&job->sums[thread].sum, job->absmax[block]);
}

static void nest_scales(const void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const quantize4_job *job = context;
    for (int64_t group = first; group < end; group++) {
        const int64_t start = group * KBIT_NESTED_BLOCK;
        const int64_t count = min64(KBIT_NESTED_BLOCK, job->blocks - start);
        const float *absmax = job->absmax + start;
        uint8_t *codes = job->args->scale_codes + start;
        float centred[KBIT_NESTED_BLOCK];
        for (int64_t i = 0; i < count; i++)
            centred[i] = f32_is_finite(absmax[i]) ? absmax[i] - job->offset : 0.0F;
        job->args->nested_absmax[group] = job->run->kernels->codec.quantize8(
            codes, centred, KBIT_F32, count, &job->run->device->nested_table, no_code_limits());
        for (int64_t i = 0; i < count; i++)
            codes[i] = f32_is_finite(absmax[i]) ? codes[i] : NESTED_NONFINITE_CODE;
    }
}

static absmax_sum merge_sums(const thread_sum *sums, int count) {
    absmax_sum total = {0};
    for (int i = 0; i < count; i++) {
        total.finite += sums[i].sum.finite;
        for (int limb = 0; limb < ABSMAX_LIMBS; limb++)
            total.limb[limb] += sums[i].sum.limb[limb];
    }
    return total;
}

kbit_status cpu_quantize4(void *device, const kbit_quantize4_args *args, kbit_call *call) {
    cpu_run run = cpu_run_begin(device, call);
    quantize4_job job = {.run = &run, .args = args};
    job.blocks = ceil_div(args->count, args->block_size);
    const int64_t sums_bytes = run.threads * (int64_t)sizeof *job.sums;
    const int64_t absmax_bytes = args->absmax ? 0 : job.blocks * (int64_t)sizeof(float);
    const kbit_status status = cpu_run_reserve(&run, sums_bytes + absmax_bytes);
    if (status != KBIT_OK || call->query)
        return status;
    job.sums = memset(run.scratch, 0, (size_t)sums_bytes);
    job.absmax = args->absmax ? args->absmax : (float *)(run.scratch + sums_bytes);
    cpu_parallel(&run, job.blocks, grain_for(args->block_size), quantize4_blocks, &job);

    absmax_sum total = merge_sums(job.sums, run.threads);
    if (args->nonfinite_blocks)
        *args->nonfinite_blocks = job.blocks - (int64_t)total.finite;
    if (!args->absmax && args->nested_offset) {
        job.offset = absmax_sum_take_mean(&total);
        *args->nested_offset = job.offset;
        cpu_parallel(&run, ceil_div(job.blocks, KBIT_NESTED_BLOCK), grain_for(KBIT_NESTED_BLOCK),
                     nest_scales, &job);
    }
    cpu_run_end(&run);
    return KBIT_OK;
}

typedef struct {
    const cpu_kernels *kernels;
    const kbit_dequantize4_args *args;
    cpu_weight4 weight;
} dequantize4_job;

static void dequantize4_spans(const void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const dequantize4_job *job = context;
    const kbit_dequantize4_args *args = job->args;
    const int64_t row_length =
        job->weight.traits & TRAIT_ROW_BLOCKS ? job->weight.row_length : INT64_MAX;
    const int64_t stop = min64(end * TASK_VALUES, args->count);
    cpu_region region = {.rows = 1};
    for (int64_t at = first * TASK_VALUES; at < stop; at += region.columns) {
        region.first = args->first + at;
        region.columns = min64(stop - at, row_length - region.first % row_length);
        job->kernels->codec.decode4(output_at(args->output, args->dtype, at), args->dtype, 0,
                                    &job->weight, &region);
    }
}

kbit_status cpu_dequantize4(void *device, const kbit_dequantize4_args *args, kbit_call *call) {
    const cpu_run run = cpu_run_begin(device, call);
    if (call->query)
        return KBIT_OK;
    const dequantize4_job job = {run.kernels, args,
                                 cpu_weight4_from(args->weight, args->first + args->count)};
    cpu_parallel(&run, ceil_div(args->count, TASK_VALUES), 2, dequantize4_spans, &job);
    return KBIT_OK;
}

typedef struct {
    const cpu_kernels *kernels;
    const void *args;
} codec8_job;

static void quantize8_blocks(const void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const codec8_job *job = context;
    const kbit_quantize8_args *args = job->args;
    for (int64_t block = first; block < end; block++) {
        const int64_t start = block * args->block_size;
        args->absmax[block] = job->kernels->codec.quantize8(
            args->codes + start, input_at(args->input, args->dtype, start), args->dtype,
            min64(args->block_size, args->count - start), args->codebook->state, no_code_limits());
    }
}

kbit_status cpu_quantize8(void *device, const kbit_quantize8_args *args, kbit_call *call) {
    const cpu_run run = cpu_run_begin(device, call);
    if (!call->query)
        cpu_parallel(&run, ceil_div(args->count, args->block_size), grain_for(args->block_size),
                     quantize8_blocks, &(codec8_job){run.kernels, args});
    return KBIT_OK;
}

static void dequantize8_blocks(const void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const codec8_job *job = context;
    const kbit_dequantize8_args *args = job->args;
    for (int64_t block = first; block < end; block++) {
        const int64_t start = block * args->block_size;
        job->kernels->codec.decode8(output_at(args->output, args->dtype, start), args->dtype,
                                    args->codes + start,
                                    min64(args->block_size, args->count - start),
                                    args->codebook->values, args->absmax[block]);
    }
}

kbit_status cpu_dequantize8(void *device, const kbit_dequantize8_args *args, kbit_call *call) {
    const cpu_run run = cpu_run_begin(device, call);
    if (!call->query)
        cpu_parallel(&run, ceil_div(args->count, args->block_size), grain_for(args->block_size),
                     dequantize8_blocks, &(codec8_job){run.kernels, args});
    return KBIT_OK;
}
