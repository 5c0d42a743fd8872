/* 4-bit weights as the kernels read them, and the plugin's one decoder of their scales. */
#ifndef KBIT_CPU_KERNELS_WEIGHT4_H
#define KBIT_CPU_KERNELS_WEIGHT4_H

#include "backends/cpu/kernels/values.h"
#include "common/numerics/blockwise.h"

enum {
    CODES4 = 16,
    CODE_GROUP = KBIT_BLOCK4_MIN, /* values that share a scale whatever the block size */
};

/* A kbit_weight4 with its options resolved. */
typedef struct {
    const uint8_t *codes;
    const float *absmax; /* NULL with nested scales */
    const uint8_t *scale_codes;
    const float *nested_absmax;
    const float *nested_values;
    float nested_offset;
    int block_shift;
    float values[CODES4];
} cpu_weight4;

CPU_INLINE float weight4_scale(const cpu_weight4 *weight, int64_t block) {
    if (weight->absmax)
        return weight->absmax[block];
    return nested_scale(weight->nested_values[weight->scale_codes[block]],
                        weight->nested_absmax[(uint64_t)block / KBIT_NESTED_BLOCK],
                        weight->nested_offset);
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
