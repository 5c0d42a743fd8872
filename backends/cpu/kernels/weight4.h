/* Low-bit weights as the kernels read them, and the plugin's one decoder of their scales. */
#ifndef KBIT_CPU_KERNELS_WEIGHT4_H
#define KBIT_CPU_KERNELS_WEIGHT4_H

#include "backends/cpu/kernels/values.h"
#include "common/numerics/blockwise.h"
#include "common/numerics/formats.h"

enum {
    CODE_GROUP = KBIT_BLOCK4_MIN, /* values that vector kernels decode at a time */
    GROUP_SHIFT = 5,
    HALF_GROUP = CODE_GROUP / 2,
    WHOLE_ROW_SHIFT = 30,
    SPARE_SCALES = 2 * MAX_LANES,
};

/* A number for each nested block, or with a mask of 0, one for all of them. */
typedef struct {
    const float *values;
    uint64_t mask;
} nested_terms;

CPU_INLINE float nested_term(nested_terms terms, int64_t block) {
    return terms.values[(uint64_t)block / KBIT_NESTED_BLOCK & terms.mask];
}

/* A kbit_weight4 with its options resolved. A scale is a float, or else a byte's entry in a table.
 * That is multiplied by the factor of its row, or by that of its nested block before an offset is
 * added. */
typedef struct {
    const uint8_t *codes;
    const float *values; /* the codebook */
    const void *scales;  /* NULL if they are bytes */
    kbit_dtype scale_dtype;
    const uint8_t *scale_codes, *zero_points;
    const float *scale_values;
    kbit_codebook_id scale_codebook; /* E4M3 or E8M0 if those are its values, or else 0 */
    nested_terms factors, offsets;
    uint32_t traits;
    int block_shift; /* without TRAIT_ROW_BLOCKS */
    int64_t block_size;
    int64_t row_length, row_blocks; /* with it */
    double blocks_per_value;        /* the same */
    int64_t blocks;                 /* that the call may read */
} cpu_weight4;

/* The bytes of that many codes. */
CPU_INLINE int64_t weight4_bytes(const cpu_weight4 *weight, int64_t values) {
    return values >> !(weight->traits & TRAITS_OF_BYTE_CODES);
}

/* The block of a value, its row, and how many values the block has from that one on. */
typedef struct {
    int64_t number, row, left;
} weight4_block;

CPU_INLINE weight4_block weight4_block_of(const cpu_weight4 *weight, int64_t value) {
    const int64_t size = weight->block_size;
    if (!(weight->traits & TRAIT_ROW_BLOCKS))
        return (weight4_block){value >> weight->block_shift, 0, size - (value & (size - 1))};
    const int64_t row = value / weight->row_length;
    const int64_t column = value % weight->row_length;
    return (weight4_block){row * weight->row_blocks + column / size, row,
                           min64(size - column % size, weight->row_length - column)};
}

CPU_INLINE float weight4_row_factor(const cpu_weight4 *weight, int64_t row) {
    return weight->factors.values[(uint64_t)row & weight->factors.mask];
}

/* For a weight with no traits but TRAIT_BYTE_SCALES and TRAIT_NESTED_OFFSETS. */
CPU_INLINE float weight4_flat_scale(const cpu_weight4 *weight, int64_t block) {
    if (weight->scales)
        return ((const float *)weight->scales)[block];
    return nested_scale(weight->scale_values[weight->scale_codes[block]],
                        nested_term(weight->factors, block), nested_term(weight->offsets, block));
}

CPU_INLINE float weight4_scale(const cpu_weight4 *weight, weight4_block block) {
    if (weight->scales)
        return load_value(weight->scales, weight->scale_dtype, block.number);
    if (weight->traits & TRAIT_ROW_BLOCKS)
        return weight->scale_values[weight->scale_codes[block.number]] *
               weight4_row_factor(weight, block.row);
    return weight4_flat_scale(weight, block.number);
}

CPU_INLINE float weight4_zero(const cpu_weight4 *weight, int64_t block) {
    return weight->zero_points ? (float)(weight->zero_points[block] - INT4_ZERO) : 0.0F;
}

/* Whether a kernel that takes those traits takes the weight. */
CPU_INLINE bool weight4_fits(const cpu_weight4 *weight, uint32_t traits) {
    return !(weight->traits & ~traits);
}

/* How a product sees the scales: as one for each 2^shift values of a row. */
typedef struct {
    int shift;
    int64_t per_row;
    bool is_stored; /* or else some are repeats */
} weight4_grid;

CPU_INLINE weight4_grid weight4_grid_of(const cpu_weight4 *weight, int64_t row_values) {
    const int64_t size = weight->block_size;
    const bool has_rows = weight->traits & TRAIT_ROW_BLOCKS;
    if (has_rows && weight->row_blocks == 1 && size > HALF_GROUP)
        return (weight4_grid){WHOLE_ROW_SHIFT, 1, true};
    const int shift = __builtin_ctzll((unsigned long long)(has_rows ? size : size | row_values));
    return (weight4_grid){shift, ceil_div(row_values, (int64_t)1 << shift), size >> shift == 1};
}

CPU_INLINE void weight4_prefetch_block(const cpu_weight4 *weight, int64_t block) {
    if (weight->scales)
        prefetch_at(weight->scales, block * dtype_bytes(weight->scale_dtype));
    else
        prefetch_at(weight->scale_codes, block);
    if (weight->zero_points)
        prefetch_at(weight->zero_points, block);
}

CPU_INLINE void weight4_prefetch_blocks(const cpu_weight4 *weight, int64_t first, int64_t count) {
    const int64_t per_line = CACHE_LINE / (weight->scales ? dtype_bytes(weight->scale_dtype) : 1);
    for (int64_t at = 0; at < count; at += per_line)
        weight4_prefetch_block(weight, first + at);
}

/* With row blocks this is an estimate, which spares a division. */
CPU_INLINE void weight4_prefetch_scale(const cpu_weight4 *weight, int64_t value) {
    weight4_prefetch_block(weight, weight->traits & TRAIT_ROW_BLOCKS
                                       ? (int64_t)((double)value * weight->blocks_per_value)
                                       : value >> weight->block_shift);
}

#endif
