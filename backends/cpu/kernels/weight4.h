/* 4-bit weights as the kernels read them, and the plugin's one decoder of their scales. */
#ifndef KBIT_CPU_KERNELS_WEIGHT4_H
#define KBIT_CPU_KERNELS_WEIGHT4_H

#include "backends/cpu/kernels/values.h"
#include "common/numerics/blockwise.h"
#include "common/numerics/formats.h"

enum {
    CODE_GROUP = KBIT_BLOCK4_MIN, /* values that share a scale whatever the block size */
};

/* A number for each nested block, or with a mask of 0, one for all of them. */
typedef struct {
    const float *values;
    uint64_t mask;
} nested_terms;

CPU_INLINE float nested_term(nested_terms terms, int64_t block) {
    return terms.values[(uint64_t)block / KBIT_NESTED_BLOCK & terms.mask];
}

/* A kbit_weight4 with its options resolved. A scale is an f32, or else a byte's entry in a table,
 * times a factor, plus an offset. */
typedef struct {
    const uint8_t *codes;
    const float *absmax; /* NULL if the scales are bytes */
    const uint8_t *scale_codes;
    const float *scale_values;
    nested_terms factors, offsets;
    uint32_t traits;
    int block_shift;
    float values[CODES4];
} cpu_weight4;

CPU_INLINE float weight4_scale(const cpu_weight4 *weight, int64_t block) {
    if (weight->absmax)
        return weight->absmax[block];
    return nested_scale(weight->scale_values[weight->scale_codes[block]],
                        nested_term(weight->factors, block), nested_term(weight->offsets, block));
}

/* Whether a kernel that takes those traits takes the weight. */
CPU_INLINE bool weight4_fits(const cpu_weight4 *weight, uint32_t traits) {
    return !(weight->traits & ~traits);
}

/* Whole rows and whole blocks both hold a multiple of 2^this values. */
CPU_INLINE int weight4_scale_shift(const cpu_weight4 *weight, int64_t row_values) {
    return (int)min64(weight->block_shift, __builtin_ctzll((unsigned long long)row_values));
}

CPU_INLINE void weight4_prefetch_scale(const cpu_weight4 *weight, int64_t value) {
    const int64_t block = value >> weight->block_shift;
    if (weight->absmax)
        prefetch_at(weight->absmax, block * (int64_t)sizeof *weight->absmax);
    else
        prefetch_at(weight->scale_codes, block);
}

#endif
