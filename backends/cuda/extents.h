/* What the planners of all the tuned families ask about a product's sizes. */
#ifndef KBIT_CUDA_EXTENTS_H
#define KBIT_CUDA_EXTENTS_H

#include <stdbool.h>

#include "backends/gpu/params.h"

static inline bool cuda_counts_in_ints(const matmul_params *product) {
    const int64_t most_extent = 1 << 26, most_stored_rows = 1 << 30;
    const double most_weights = 0x1p36;
    const int64_t stored_rows =
        product->groups * (product->transposed ? product->k : product->width);
    return product->m <= most_extent && product->width <= most_extent &&
           product->k <= most_extent && product->ld_x <= INT32_MAX &&
           stored_rows <= most_stored_rows &&
           (double)stored_rows * (double)product->ld_w <= most_weights;
}

/* A scale may change every 32 values of a stored row, rather than every 64. */
static inline bool cuda_has_fine_scales(const matmul_params *product) {
    const uint32_t step_shift = 6;
    return product->weight.block_shift < step_shift || product->ld_w % (1 << step_shift) != 0;
}

#endif
