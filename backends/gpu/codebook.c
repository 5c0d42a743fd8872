/* Codebooks on the device, and 4-bit weights as kernels take them. */
#include <stdlib.h>

#include "backends/gpu/plan.h"
#include "common/numerics/codebooks.h"

static void reverse(uint32_t *words, uint32_t count) {
    for (uint32_t i = 0; i < count / 2; i++) {
        const uint32_t word = words[i];
        words[i] = words[count - 1 - i];
        words[count - 1 - i] = word;
    }
}

static void order_buckets(code_table *table, codebook_params *params) {
    const code_search *search = &table->search;
    const uint32_t negatives = search->bucket_count - search->negative_start;
    params->negative_bytes = (int32_t)(negatives * sizeof *table->buckets);
    params->to_key = (float)(0x1p-127 / f32_from_bits(search->smallest));
    const float negative = code_table_negative_limit(table);
    const float positive = code_table_positive_limit(table);
    params->negative_key = negative < 0.0F ? f32_bits(negative * params->to_key) : 0;
    /* Kernels rely on this key being tiny, as it is unless negative values lie nearer to zero. */
    if (positive > 0.0F && positive * params->to_key < 0x1p-101F)
        params->positive_key = f32_bits(positive * params->to_key) + 1;
    reverse(table->buckets, search->bucket_count);
    reverse(table->buckets + negatives, search->negative_start);
}

/* 16 values travel in the kernel's parameters, so only 256 get a table on the device. */
kbit_status gpu_codebook_create(void *device, const kbit_codebook *codebook, void **state) {
    const gpu_device *gpu = device;
    *state = NULL;
    if (codebook->size == CODES4)
        return KBIT_OK;
    codebook_params *params = malloc(sizeof *params);
    code_table *table = malloc(sizeof *table);
    if (!params || !table) {
        free(params);
        free(table);
        return gpu->host->fail(KBIT_ERROR_MEMORY, "out of host memory for a codebook");
    }
    code_table_build(table, codebook->values, codebook->size, codebook->sorted != 0);
    *params = (codebook_params){.search = table->search};
    if (table->search.bucket_count)
        order_buckets(table, params);

    const kbit_runtime_table *runtime = gpu->backend->runtime;
    void *copy = NULL;
    kbit_status status = runtime->alloc(device, KBIT_MEMORY_DEVICE, sizeof *table, &copy);
    params->table = status == KBIT_OK ? copy : NULL;
    if (status == KBIT_OK)
        status = runtime->copy(device, KBIT_COPY_UPLOAD, copy, table, sizeof *table, NULL);
    if (status == KBIT_OK)
        status = runtime->stream_synchronize(device, NULL);
    free(table);
    if (status == KBIT_OK)
        *state = params;
    else
        gpu_codebook_destroy(device, params);
    return status;
}

void gpu_codebook_destroy(void *device, void *state) {
    const gpu_device *gpu = device;
    codebook_params *params = state;
    if (params && params->table)
        gpu->backend->runtime->free(device, KBIT_MEMORY_DEVICE, (void *)params->table);
    free(params);
}

kbit_status gpu_prepare(gpu_device *device) {
    const kbit_codebook nesting = {.struct_size = sizeof nesting,
                                   .values = dynamic_signed_values,
                                   .size = CODE_TABLE_SIZE,
                                   .sorted = 1};
    return gpu_codebook_create(device, &nesting, &device->nesting_codebook);
}

void gpu_release(gpu_device *device) {
    gpu_codebook_destroy(device, device->nesting_codebook);
    device->nesting_codebook = NULL;
}

codebook_params gpu_codebook_params(const void *codebook_state) {
    return *(const codebook_params *)codebook_state;
}

static void describe_rows(weight_params *params, int64_t row_length, int64_t block_size) {
    if (row_length < 1 || row_length > INT32_MAX)
        return;
    params->row_length = (uint32_t)row_length;
    params->block_size = (uint32_t)block_size;
    params->row_blocks = (uint32_t)gpu_divide_up(row_length, block_size);
    const bool divides_rows = params->traits & TRAIT_ROW_BLOCKS || row_length % block_size == 0;
    const bool is_exact = block_size % 16 == 0 && row_length / 8 * (block_size / 8) <= UINT32_MAX;
    params->exact_reciprocal = divides_rows && (params->row_blocks == 1 || is_exact);
    if (params->exact_reciprocal && params->row_blocks > 1)
        params->block_reciprocal = (uint32_t)gpu_divide_up((int64_t)1 << 32, block_size / 8);
}

weight_params gpu_weight_params(const kbit_weight4 *weight, int64_t row_length) {
    const bool has_f32_scales = weight->scale_dtype == KBIT_F32;
    weight_params params = {
        .codes = weight->codes,
        .absmax = has_f32_scales ? weight->scales : weight->absmax,
        .half_scales = has_f32_scales ? NULL : weight->scales,
        .zero_points = weight->zero_points,
        .factors = weight->factors,
        .block_shift = gpu_log2(weight->block_size),
        .traits = weight_traits(weight),
        .scale_dtype = weight->scale_dtype,
        .factor_per_row = weight->factor_per_row,
    };
    describe_rows(&params, row_length, weight->block_size);
    if (!weight->absmax && weight->scale_codes) {
        params.scale_codes = weight->scale_codes;
        params.nested_absmax = weight->nested_absmax;
        params.nested_values = gpu_codebook_params(weight->nested_codebook->state).table->values;
        params.device_offset = weight->device_nested_offset;
        params.nested_offsets = weight->nested_offsets;
        params.offset = weight->nested_offset;
    }
    memcpy(params.values, weight->codebook->values, sizeof params.values);
    return params;
}
