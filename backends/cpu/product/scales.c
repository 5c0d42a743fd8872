/* The scales and zeros of some rows of weights, for kernels that take them as floats. */
#include "backends/cpu/product/product.h"

CPU_INLINE void decode_stored(const cpu_kernels *kernels, float *scales, float *zeros,
                              const cpu_weight4 *weight, weight4_block block, int64_t count) {
    if (weight->scales || weight->scale_codebook)
        kernels->codec.scales(scales, weight, block, count);
    else
        kernels->codec.nested_scales(scales, weight, block.number, count);
    if (zeros)
        kernels->codec.zeros(zeros, weight->zero_points + block.number, count);
}

static void decode_repeated(float *scales, float *zeros, const cpu_weight4 *weight, int64_t first,
                            int shift, int64_t count) {
    weight4_block block = weight4_block_of(weight, first);
    for (int64_t at = 0; at < count; block.number++, block.left = weight->block_size) {
        const float scale = weight4_scale(weight, block);
        const int64_t end = min64(at + ((block.left - 1) >> shift) + 1, count);
        for (; at < end; at++) {
            scales[at] = scale;
            if (zeros)
                zeros[at] = weight4_zero(weight, block.number);
        }
    }
}

int64_t cpu_decode_scales(const cpu_kernels *kernels, float *scales, float *zeros,
                          const cpu_weight4 *weight, const weight4_grid *grid,
                          const cpu_region *region) {
    const int64_t count = ((region->columns - 1) >> grid->shift) + 1;
    const bool has_row_factors = weight->traits & TRAIT_FACTORS && weight->factors.mask;
    const int64_t rows_at_once =
        grid->is_stored && count == grid->per_row && !has_row_factors ? region->rows : 1;
    weight4_block block = weight4_block_of(weight, region->first);
    for (int64_t row = 0; row < region->rows; row += rows_at_once) {
        float *row_zeros = zeros ? zeros + row * count : NULL;
        if (grid->is_stored)
            decode_stored(kernels, scales + row * count, row_zeros, weight, block,
                          rows_at_once * count);
        else
            decode_repeated(scales + row * count, row_zeros, weight,
                            region->first + row * region->stride, grid->shift, count);
        block.number += grid->per_row;
        block.row++;
    }
    memset(scales + region->rows * count, 0, MAX_LANES * sizeof *scales);
    if (zeros)
        memset(zeros + region->rows * count, 0, MAX_LANES * sizeof *zeros);
    return count;
}
