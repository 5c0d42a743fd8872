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

cpu_product_plan cpu_product_plan_for(const cpu_run *run, const cpu_product *product) {
    if (product->m == 0 || product->n == 0)
        return (cpu_product_plan){run->kernels->tier, 0};
    const cpu_product_plan dots = cpu_dots_plan(run, product);
    return dots.kernel ? dots : cpu_tiles_plan(run, product);
}

void cpu_product_run(const cpu_run *run, const cpu_product *product, char *scratch) {
    if (product->m == 0 || product->n == 0)
        return;
    if (cpu_dots_plan(run, product).kernel)
        cpu_dots_run(run, product, scratch);
    else
        cpu_tiles_run(run, product, scratch);
}

kbit_status cpu_product_op(cpu_run *run, const cpu_product *product) {
    const cpu_product_plan plan = cpu_product_plan_for(run, product);
    run->call->kernel = plan.kernel;
    const kbit_status status = cpu_run_reserve(run, plan.scratch_bytes);
    if (status == KBIT_OK && !run->call->query)
        cpu_product_run(run, product, run->scratch);
    cpu_run_end(run);
    return status;
}
