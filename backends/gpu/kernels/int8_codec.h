/* LLM.int8 on one matrix: outlier columns, quantize and dequantize. A thread takes eight columns
 * at a time. A group quantizes a whole row, whose second reading comes from the cache. */
#ifndef KBIT_GPU_INT8_CODEC_H
#define KBIT_GPU_INT8_CODEC_H

#include "backends/gpu/kernels/reduce.h"

KB_FN bool is_outlier(float value, float threshold) {
    return threshold > 0.0F && (value >= threshold || value <= -threshold);
}

/* Rounds to even by adding 1.5 * 2^23, which leaves the integer in the low bits. */
KB_FN uint32_t int8_code(block_scaling scaling, float value) {
    return f32_bits(block_normalize(scaling, value) + 0x1.8p23F) & 0xffU;
}

/* A byte for each of eight columns: 1 if it holds an outlier in the given rows. */
KB_FN uint64_t flag_columns(int dtype, KB_GLOBAL const void *x, int64_t ld, int64_t first_row,
                            int64_t end_row, int64_t column, int valid, float threshold) {
    enum { BATCH = 4 };
    uint64_t flags = 0;
    for (int64_t row = first_row; row < end_row; row += BATCH) {
        raw8 raw[BATCH];
        KB_UNROLL
        for (int r = 0; r < BATCH; r++)
            raw[r] = load_raw8(dtype, x, (row + r) * ld + column, row + r < end_row ? valid : 0);
        KB_UNROLL
        for (int r = 0; r < BATCH; r++) {
            float values[8];
            unpack8(dtype, raw[r], values);
            KB_UNROLL
            for (int i = 0; i < 8; i++)
                flags |= is_outlier(values[i], threshold) ? 1UL << (8 * i) : 0UL;
        }
    }
    return flags;
}

/* The absmax of one row without its outliers, by the whole group. */
KB_FN float row_absmax(int dtype, KB_GLOBAL const void *x, int64_t start, int64_t columns,
                       float threshold, KB_LOCAL uint32_t *scratch) {
    uint32_t largest = 0;
    for (int64_t column = GPU_RUN * thread_id(); column < columns; column += GPU_TILE) {
        float run[GPU_RUN];
        load16(dtype, x, start + column, valid_part(columns - column, GPU_RUN), run);
        KB_UNROLL
        for (int i = 0; i < GPU_RUN; i++)
            largest =
                max_u32(largest, is_outlier(run[i], threshold) ? 0 : f32_magnitude_bits(run[i]));
    }
    return absmax_from_bits(reduce(REDUCE_MAX, largest, GPU_GROUP, scratch));
}

/* Eight codes of a row; zero in the columns whose byte in `flags` is 1. */
KB_FN uint64_t int8_codes(const float *values, float absmax, uint64_t flags) {
    const block_scaling scaling = block_scaling_for(absmax, INT8_RANGE);
    uint64_t word = 0;
    KB_UNROLL
    for (int i = 0; i < 8; i++)
        word |= (uint64_t)int8_code(scaling, values[i]) << (8 * i);
    return f32_is_finite(absmax) ? word & ~(flags * 0xffU) : 0;
}

#endif
