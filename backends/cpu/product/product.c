#include "backends/cpu/product/product.h"

void cpu_store_sums(const void *context, const cpu_sums *sums) {
    const cpu_result *result = context;
    const cpu_kernels *kernels = result->kernels;
    float buffer[MAX_SUMS_COLUMNS];
    const float *bias = NULL;
    if (result->bias)
        bias = as_f32(kernels, buffer, result->bias, result->dtype, sums->column, sums->columns);
    for (int64_t row = 0; row < sums->rows; row++) {
        float *values = (float *)sums->values + row * sums->stride;
        if (bias)
            kernels->product.add(values, bias, sums->columns);
        const int64_t at = (sums->row + row) * result->stride + sums->column;
        kernels->values.narrow(output_at(result->values, result->dtype, at), result->dtype, values,
                               sums->columns);
    }
}

bool cpu_product_rounds(const cpu_kernels *kernels, const cpu_product *product) {
    const cpu_rounded_kernels *rounded = &kernels->product.rounded;
    const bool gains = product->activations.dtype != KBIT_BF16 ||
                       product->m < rounded->bf16_first || product->m > rounded->bf16_last;
    return product->may_round && rounded->tile.name && gains && product->k > 0 &&
           product->k % CODE_GROUP == 0 && product->k <= MAX_USUAL_K;
}

void cpu_decode_scales(const cpu_kernels *kernels, float *scales, const cpu_weight4 *weight,
                       int64_t first, int shift, int64_t count) {
    const int64_t block = first >> weight->block_shift;
    if (shift != weight->block_shift) {
        for (int64_t i = 0; i < count; i++)
            scales[i] = weight4_scale(weight, (first + (i << shift)) >> weight->block_shift);
    } else if (weight->absmax) {
        memcpy(scales, weight->absmax + block, (size_t)count * sizeof *scales);
    } else {
        kernels->codec.nested_scales(scales, weight, block, count);
    }
}
