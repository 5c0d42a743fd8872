/* What the tuned kernels know of a weight's format: which decoder its codes need, and where its
 * scales lie. */
#ifndef KBIT_CUDA_WEIGHTS_TRAITS_H
#define KBIT_CUDA_WEIGHTS_TRAITS_H

#include <stdbool.h>

#include "backends/gpu/params.h"

enum {
    CUDA_NIBBLE_TRAITS = FLAT_TRAITS | TRAIT_ROW_BLOCKS | TRAIT_HALF_SCALES | TRAIT_FACTORS,
    CUDA_ZERO_POINT_TRAITS =
        TRAIT_LOW_NIBBLE_FIRST | TRAIT_ROW_BLOCKS | TRAIT_HALF_SCALES | TRAIT_ZERO_POINTS,
    CUDA_BYTE_TRAITS = TRAITS_OF_BYTE_CODES | TRAIT_ROW_BLOCKS | TRAIT_HALF_SCALES,
    CUDA_TRAITS = CUDA_NIBBLE_TRAITS | CUDA_ZERO_POINT_TRAITS | CUDA_BYTE_TRAITS,

    LEAST_SPAN_SHIFT = 4,
    MOST_SPAN_SHIFT = 8,
};

static inline bool cuda_takes_traits(uint32_t kernel_traits, const matmul_params *product) {
    const uint32_t traits = product->weight.traits;
    return !(traits & ~kernel_traits) &&
           !(traits & TRAITS_OF_BYTE_CODES) == !(kernel_traits & TRAITS_OF_BYTE_CODES);
}

/* Column c of stored row r is in block (r * row_units + high(c / 8 * reciprocal)) >> unit_shift. */
typedef struct {
    const void *first;
    uint32_t scale_bytes;
    uint32_t row_units, reciprocal, unit_shift;
    /* A span is an aligned stretch of a row that has one scale. 0: no kernel takes the layout. */
    uint32_t span_shift;
    /* A run is as many neighbouring spans as one aligned load of up to four bytes has scales for.
     */
    uint32_t run_shift;
} scale_layout;

scale_layout cuda_scale_layout(const matmul_params *product);

/* The layout for a kernel whose spans are at most 2^span_shift long, and its runs 2^run_span_shift.
 */
scale_layout cuda_cut_layout(scale_layout layout, uint32_t span_shift, uint32_t run_span_shift);

#endif
