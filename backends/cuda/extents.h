/* What the planners of all the tuned families ask about a product's sizes. */
#ifndef KBIT_CUDA_EXTENTS_H
#define KBIT_CUDA_EXTENTS_H

#include <stdbool.h>

#include "backends/gpu/params.h"

static inline int64_t cuda_stored_rows(const matmul_params *product) {
    return product->groups * (product->transposed ? product->k : product->width);
}

static inline bool cuda_counts_in_ints(const matmul_params *product) {
    const int64_t most_extent = 1 << 26, most_stored_rows = 1 << 30;
    const double most_weights = 0x1p36;
    const int64_t stored_rows = cuda_stored_rows(product);
    return product->m <= most_extent && product->width <= most_extent &&
           product->k <= most_extent && product->ld_x <= INT32_MAX &&
           stored_rows <= most_stored_rows &&
           (double)stored_rows * (double)product->ld_w <= most_weights;
}

static inline int64_t cuda_row_bytes(const matmul_params *product) {
    return product->weight.traits & TRAITS_OF_BYTE_CODES ? product->ld_w : product->ld_w / 2;
}

#endif
