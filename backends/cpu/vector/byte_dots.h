/* The loop of the dot kernels for 8-bit codes, whose step is one group, for any way of decoding. */
#ifndef KBIT_CPU_VECTOR_BYTE_DOTS_H
#define KBIT_CPU_VECTOR_BYTE_DOTS_H

#include "backends/cpu/vector/bytes.h"

enum { BYTE_DOTS_MAX_ROWS = 2 * DOT_ROWS };

typedef struct {
    void (*load)(vf values[GROUP_VECTORS], group_kind kind, const uint8_t *codes);
    group_kind kind;
    float unit; /* of those values */
} byte_style;

CPU_INLINE void add_byte_group(byte_style style, int x_rows, vf sums[DOT_ROWS],
                               const uint8_t *codes, float scale, const vf *x) {
    vf weights[GROUP_VECTORS];
    style.load(weights, style.kind, codes);
    UNROLLED_FOR (int64_t row = 0; row < x_rows; row++) {
        vf partial = weights[0] * x[row * GROUP_VECTORS];
        UNROLLED_FOR (int64_t i = 1; i < GROUP_VECTORS; i++)
            partial = v_fma(weights[i], x[row * GROUP_VECTORS + i], partial);
        sums[row] = v_fma(partial, (vf)v_splat(f32_bits(scale)), sums[row]);
    }
}

/* The two groups of a cache line have sums of their own, which halves the chain of additions. */
CPU_INLINE void byte_dot_rows(byte_style style, int x_rows, cpu_dot4 dot) {
    const int64_t group_vectors = (int64_t)x_rows * GROUP_VECTORS;
    for (int64_t row = 0; row < dot.rows; row++) {
        const uint8_t *codes = dot.codes + row * dot.code_stride;
        const float *scales = dot.scales + row * dot.scale_stride;
        const vf *x = dot.x;
        vf sums[2][DOT_ROWS] = {{{0}}};
        int64_t at = 0;
        for (; at + CACHE_LINE <= dot.k; at += CACHE_LINE, x += 2 * group_vectors) {
            prefetch_at(dot.upcoming, row * dot.k + at);
            UNROLLED_FOR (int64_t i = 0; i < 2; i++)
                add_byte_group(
                    style, x_rows, sums[x_rows == 1 ? i : 0], codes + at + i * CODE_GROUP,
                    scales[(at + i * CODE_GROUP) >> dot.scale_shift], x + i * group_vectors);
        }
        if (at < dot.k)
            add_byte_group(style, x_rows, sums[0], codes + at, scales[at >> dot.scale_shift], x);
        UNROLLED_FOR (int64_t i = 0; i < x_rows; i++)
            dot.sums[i * dot.sums_stride + row] += v_sum(sums[0][i] + sums[1][i]) * style.unit;
    }
}

CPU_INLINE void multiply_byte_dots(const cpu_dot4 *dot, byte_style style) {
    WITH_DOT_ROWS(dot->x_rows, byte_dot_rows(style, ROWS, *dot));
}

CPU_INLINE cpu_dot4_kernel byte_dot_kernel(void (*arrange)(void *, const float *),
                                           void (*multiply)(const cpu_dot4 *)) {
    return (cpu_dot4_kernel){.name = CPU_TIER_NAME "-byte-dots",
                             .max_rows = BYTE_DOTS_MAX_ROWS,
                             .step = CODE_GROUP,
                             .step_bytes = CODE_GROUP * sizeof(float),
                             .finest_scale_shift = GROUP_SHIFT,
                             .arrange = arrange,
                             .multiply = multiply};
}

#endif
