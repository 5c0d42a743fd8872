/* The loops of the dot kernels, for any way of decoding and multiplying. */
#ifndef KBIT_CPU_ARM_DOT_H
#define KBIT_CPU_ARM_DOT_H

#include "backends/cpu/arm/neon.h"

enum {
    /* Dots decode once for every DOT_ROWS rows. Past this, that takes more instructions than
     * tiles do to decode once and pad the rows. */
    DOT4_MAX_ROWS = 6,
    HALF_PARTS = 4, /* the most vectors that half a group decodes to */
    LINE_VECTORS = CACHE_LINE / VECTOR_BYTES,
    INT8_PREFETCH_BYTES = 4096,
};

/* A step is one group: its even codes, then its odd ones. */
typedef struct {
    int64_t parts; /* vectors that each of those halves decodes to */
    void (*decode)(vf values[HALF_PARTS], const code4_table *table, uint8x16_t codes);
    vf (*first_product)(vf weights, vf x);
    vf (*add_product)(vf sums, vf weights, vf x);
} dot4_style;

/* With few rows, each half has sums of its own, so that no chain of additions is long. */
CPU_INLINE void dot4_group(int x_rows, dot4_style style, vf sums[DOT_ROWS],
                           const code4_table *table, const uint8_t *codes, float scale,
                           const vf *x) {
    const bool split = x_rows <= DOT_ROWS / 2;
    const uint8x16x2_t nibbles = load_nibbles(codes);
    vf unscaled[DOT_ROWS];
    UNROLLED_FOR (int64_t half = 0; half < 2; half++) {
        vf weights[HALF_PARTS];
        style.decode(weights, table, nibbles.val[half]);
        UNROLLED_FOR (int64_t i = 0; i < style.parts; i++) {
            UNROLLED_FOR (int64_t row = 0; row < x_rows; row++) {
                const vf values = x[(2 * row + half) * style.parts + i];
                vf *sum = &unscaled[split ? half * x_rows + row : row];
                *sum = i == 0 && (split || half == 0) ? style.first_product(weights[i], values)
                                                      : style.add_product(*sum, weights[i], values);
            }
        }
    }
    const int chains = split ? 2 * x_rows : x_rows;
    UNROLLED_FOR (int i = 0; i < chains; i++)
        sums[i] = vfmaq_n_f32(sums[i], unscaled[i], scale);
}

CPU_INLINE void dot4_rows(int x_rows, dot4_style style, const code4_table *table, cpu_dot4 dot) {
    for (int64_t row = 0; row < dot.rows; row++) {
        const uint8_t *codes = dot.codes + row * dot.code_stride;
        const float *scales = dot.scales + row * dot.scale_stride;
        const int64_t ahead = dot.upcoming + row * (dot.k / 2) - codes;
        const vf *x = dot.x;
        vf sums[DOT_ROWS] = {{0}};
        for (int64_t at = 0; at < dot.k; at += CODE_GROUP) {
            prefetch_at(codes, ahead);
            dot4_group(x_rows, style, sums, table, codes, scales[at >> dot.scale_shift], x);
            codes += CODE_GROUP / 2;
            x += 2 * style.parts * x_rows;
        }
        UNROLLED_FOR (int64_t i = 0; i < x_rows; i++)
            dot.sums[i * dot.sums_stride + row] +=
                vaddvq_f32(x_rows <= DOT_ROWS / 2 ? sums[i] + sums[x_rows + i] : sums[i]);
    }
}

CPU_INLINE void multiply_dot4(const cpu_dot4 *dot, code4_table table, dot4_style style) {
    WITH_DOT_ROWS(dot->x_rows, dot4_rows(ROWS, style, &table, *dot));
}

/* For a decoder that reads only the upper halves. */
CPU_INLINE code4_table bf16_table(const float *values) {
    code4_table table = v_table(values);
    table.upper = rounded_table(&table, KBIT_BF16, (code_group){.scales = {1.0F}}, 0);
    return table;
}

CPU_INLINE cpu_dot4_kernel dot4_kernel(kbit_dtype dtype, void (*arrange)(void *, const float *),
                                       void (*multiply)(const cpu_dot4 *)) {
    return (cpu_dot4_kernel){.name = CPU_TIER_NAME "-dots",
                             .max_rows = DOT4_MAX_ROWS,
                             .step = CODE_GROUP,
                             .step_bytes = CODE_GROUP * dtype_bytes(dtype),
                             .finest_scale_shift = GROUP_SHIFT,
                             .arrange = arrange,
                             .multiply = multiply};
}

/* sums + the products of w and x, in any lanes */
typedef vi (*byte_product)(vi sums, int8x16_t w, int8x16_t x);

CPU_INLINE void dot_int8_rows(int x_rows, byte_product product, int32_t *out, int64_t out_stride,
                              const int8_t *x, int64_t x_stride, const int8_t *w, int64_t count) {
    vi sums[DOT_ROWS][LINE_VECTORS] = {{{0}}};
    int64_t line = 0;
    for (; line + CACHE_LINE <= count; line += CACHE_LINE) {
        prefetch_at(w, line + INT8_PREFETCH_BYTES);
        UNROLLED_FOR (int64_t i = 0; i < LINE_VECTORS; i++) {
            const int64_t at = line + i * VECTOR_BYTES;
            UNROLLED_FOR (int64_t row = 0; row < x_rows; row++)
                sums[row][i] =
                    product(sums[row][i], vld1q_s8(w + at), vld1q_s8(x + row * x_stride + at));
        }
    }
    UNROLLED_FOR (int64_t row = 0; row < x_rows; row++) {
        vu lanes = {0};
        UNROLLED_FOR (int i = 0; i < LINE_VECTORS; i++)
            lanes += (vu)sums[row][i];
        uint32_t sum = vaddvq_u32(lanes);
        for (int64_t at = line; at < count; at++)
            sum += (uint32_t)(w[at] * x[row * x_stride + at]);
        out[row * out_stride] = (int32_t)sum;
    }
}

#endif
