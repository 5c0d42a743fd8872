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
        if (result->accumulate) {
            float before[MAX_SUMS_COLUMNS];
            kernels->product.add(
                values, as_f32(kernels, before, result->values, result->dtype, at, sums->columns),
                sums->columns);
        }
        kernels->values.narrow(output_at(result->values, result->dtype, at), result->dtype, values,
                               sums->columns);
    }
}

int64_t cpu_column_blocks(cpu_products products, int64_t block_columns) {
    int64_t blocks = 0;
    for (int64_t i = 0; i < products.count; i++)
        blocks += ceil_div(products.each[i].n, block_columns);
    return blocks;
}

const cpu_product *cpu_find_block(cpu_products products, int64_t block_columns, int64_t block,
                                  int64_t *column) {
    const cpu_product *product = products.each;
    for (*column = block * block_columns; *column >= product->n; product++)
        *column -= round_up(product->n, block_columns);
    return product;
}

bool cpu_product_rounds(const cpu_kernels *kernels, const cpu_product *product) {
    const cpu_rounded_kernels *rounded = &kernels->product.rounded;
    const bool gains = product->activations.dtype != KBIT_BF16 ||
                       product->m < rounded->bf16_first || product->m > rounded->bf16_last;
    return product->may_round && rounded->tile.name && gains && product->k > 0 &&
           product->k % CODE_GROUP == 0 && product->k <= MAX_USUAL_K &&
           weight4_fits(product->weights.data, ROUNDED_TRAITS) &&
           weight4_grid_of(product->weights.data, product->k).shift >= GROUP_SHIFT;
}
