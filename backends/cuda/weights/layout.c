#include "backends/cuda/extents.h"
#include "backends/cuda/weights/traits.h"
#include "backends/gpu/plan.h"

enum { FLAT_UNIT_SHIFT = 5, RUN_BYTES = 4 };

static uint32_t longest_run_shift(const matmul_params *product, const scale_layout *layout) {
    const weight_params *weight = &product->weight;
    const int64_t bytes = layout->scale_bytes, block_size = 1 << layout->span_shift;
    uint32_t shift = 0;
    for (int64_t run = 2; run * bytes <= RUN_BYTES; run *= 2, shift++)
        if (run * block_size > 1 << MOST_SPAN_SHIFT || product->ld_w % (run * block_size) ||
            !gpu_is_aligned(layout->first, (size_t)(run * bytes)) ||
            !gpu_is_aligned(weight->zero_points, (size_t)run))
            break;
    return shift;
}

scale_layout cuda_scale_layout(const matmul_params *product) {
    const weight_params *weight = &product->weight;
    const bool has_row_blocks = weight->traits & TRAIT_ROW_BLOCKS;
    const int64_t block_size = has_row_blocks ? weight->block_size : 1U << weight->block_shift;
    /* Blocks start at the multiples of this, within a row. */
    const int64_t starts = (1 << MOST_SPAN_SHIFT) | (!has_row_blocks ? block_size | product->ld_w
                                                     : weight->row_blocks > 1 ? block_size
                                                                              : 0);
    scale_layout layout = {
        .span_shift = gpu_log2(starts), .first = weight->scale_codes, .scale_bytes = 1};
    if (weight->absmax || weight->half_scales) {
        layout.first = weight->absmax ? (const void *)weight->absmax : weight->half_scales;
        layout.scale_bytes = weight->absmax ? sizeof(float) : sizeof(uint16_t);
    }
    if (has_row_blocks) {
        if (!weight->exact_reciprocal ||
            cuda_stored_rows(product) * weight->row_blocks > UINT32_MAX)
            return (scale_layout){0};
        layout.row_units = weight->row_blocks;
        layout.reciprocal = weight->block_reciprocal;
    } else {
        layout.row_units = (uint32_t)(product->ld_w >> FLAT_UNIT_SHIFT);
        layout.reciprocal = 1U << (32 + 3 - FLAT_UNIT_SHIFT);
        layout.unit_shift = weight->block_shift - FLAT_UNIT_SHIFT;
    }
    if (block_size == 1 << layout.span_shift)
        layout.run_shift = longest_run_shift(product, &layout);
    return layout;
}

scale_layout cuda_cut_layout(scale_layout layout, uint32_t span_shift, uint32_t run_span_shift) {
    if (layout.span_shift > span_shift) {
        layout.span_shift = span_shift;
        layout.run_shift = 0;
    }
    layout.run_shift = (uint32_t)gpu_min(layout.run_shift,
                                         gpu_max((int64_t)run_span_shift - layout.span_shift, 0));
    return layout;
}
