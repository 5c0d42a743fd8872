/* The loops of the tile and dot kernels, for any way of multiplying words. */
#ifndef KBIT_CPU_VECTOR_MULTIPLY_H
#define KBIT_CPU_VECTOR_MULTIPLY_H

#include CPU_VECTOR_HEADER

enum { INT8_PREFETCH_BYTES = 4096, STEP_IS_BLOCK = STEP == 1 << USUAL_SCALE_SHIFT };

/* sums + the dot product of each word of `weights` with that of `x`. Real and whole sums keep
 * their own types throughout: with casts in the loop, gcc copies and spills them. */
typedef vf (*real_product)(vf sums, vu weights, vu x);
typedef vu (*whole_product)(vu sums, vu weights, vu x);

CPU_INLINE vf product_of_f32(vf sums, vu weights, vu x) {
    return v_fma((vf)weights, (vf)x, sums);
}

CPU_INLINE vu product_of_i16(vu sums, vu weights, vu x) {
    return sums + v_dot_pairs(weights, x);
}

/* One of `real` and `whole` is NULL, and so may its sums be. */
CPU_INLINE void multiply_words(const cpu_tile *tile, int vectors, int64_t first, int64_t end,
                               real_product real, vf real_sums[2][TILE_ROWS], whole_product whole,
                               vu whole_sums[2][TILE_ROWS]) {
    for (int64_t word = first; word < end; word++) {
        vu x[2];
        UNROLLED_FOR (int64_t v = 0; v < vectors; v++)
            x[v] = v_load_words(tile->activations + (v * PANEL_WORDS + word) * LANES);
        UNROLLED_FOR (int64_t row = 0; row < TILE_ROWS; row++) {
            const vu weight = v_splat(tile->weights[row * PANEL_STRIDE + word]);
            UNROLLED_FOR (int v = 0; v < vectors; v++) {
                if (real)
                    real_sums[v][row] = real(real_sums[v][row], weight, x[v]);
                else
                    whole_sums[v][row] = whole(whole_sums[v][row], weight, x[v]);
            }
        }
    }
}

CPU_INLINE void multiply_vectors(const cpu_tile tile, int vectors, real_product real,
                                 whole_product whole) {
    vf real_sums[2][TILE_ROWS] = {{{0}}};
    vu whole_sums[2][TILE_ROWS] = {{{0}}};
    multiply_words(&tile, vectors, 0, tile.words, real, real_sums, whole, whole_sums);
    const vu kept = v_splat(tile.accumulate ? UINT32_MAX : 0);
    UNROLLED_FOR (int64_t v = 0; v < vectors; v++) {
        UNROLLED_FOR (int64_t row = 0; row < TILE_ROWS; row++) {
            uint32_t *out = (uint32_t *)tile.sums + v * tile.sums_stride + row * LANES;
            const vu before = v_load_words(out) & kept;
            v_store_words(out, real ? (vu)((vf)before + real_sums[v][row])
                                    : before + whole_sums[v][row]);
        }
    }
}

CPU_INLINE void multiply_tile(const cpu_tile *tile, real_product real, whole_product whole) {
    if (tile->vectors == 2)
        multiply_vectors(*tile, 2, real, whole);
    else
        multiply_vectors(*tile, 1, real, whole);
}

CPU_INLINE cpu_tile_kernel tile_kernel(const char *name, cpu_word word,
                                       void (*multiply)(const cpu_tile *)) {
    return (cpu_tile_kernel){name, word, TILE_ROWS, LANES, 1, multiply, NULL, NULL};
}

/* A step of activations is arranged into `parts` vectors. */
CPU_INLINE cpu_dot4_kernel dot4_kernel(const char *name, int64_t max_rows, int64_t parts,
                                       void (*arrange)(void *, const float *),
                                       void (*multiply)(const cpu_dot4 *)) {
    return (cpu_dot4_kernel){.name = name,
                             .max_rows = max_rows,
                             .step = STEP,
                             .step_bytes = parts * VECTOR_BYTES,
                             .finest_scale_shift = GROUP_SHIFT - 1,
                             .max_nested_rows = STEP_IS_BLOCK,
                             .arrange = arrange,
                             .multiply = multiply};
}

/* A vector of codes as whole numbers. */
typedef struct {
    vu parts[CODES_PER_LANE / 2];
} whole_step;

/* Adds the products of those, times `scales`, to each row's sums. */
typedef void (*dot4_stepper)(int x_rows, vf sums[DOT_ROWS], const whole_step *weights, vf scales,
                             const vu *x);

typedef struct {
    int parts; /* vectors that a step decodes to */
    void (*decode)(vu *values, const code4_table *table, vu codes, int half);
    real_product product;
    const uint8_t *order_for_halves;
    /* Optional, in place of `decode` and `product`; the sums then count in `unit`. */
    whole_step (*decode_whole)(const code4_table *table, vu codes);
    dot4_stepper step;
    float unit;
    /* By one step, or else the many products that wait for the decoding fill the scheduler. */
    bool decodes_ahead;
} dot4_style;

/* The codes are multiplied unscaled, and each lane's sum is then scaled once. */
CPU_INLINE void dot4_step(dot4_style style, int x_rows, vf sums[DOT_ROWS], const code4_table *table,
                          vu codes, vf scales, const vu *x) {
    if (style.step) {
        const whole_step weights = style.decode_whole(table, codes);
        style.step(x_rows, sums, &weights, scales, x);
        return;
    }
    vf partial[DOT_ROWS] = {{0}};
    UNROLLED_FOR (int half = 0; half < 2; half++) {
        vu weights[CODES_PER_LANE / 2];
        style.decode(weights, table, codes, half);
        UNROLLED_FOR (int i = 0; i < style.parts / 2; i++) {
            UNROLLED_FOR (int row = 0; row < x_rows; row++)
                partial[row] = style.product(partial[row], weights[i],
                                             x[row * style.parts + half * style.parts / 2 + i]);
        }
        /* One row alone would be one long chain of additions. */
        if (half == 0 && x_rows > 1)
            continue;
        UNROLLED_FOR (int row = 0; row < x_rows; row++) {
            sums[row + !half] = v_fma(partial[row], scales, sums[row + !half]);
            partial[row] = (vf){0};
        }
    }
}

CPU_INLINE vu ordered_codes(dot4_style style, vu codes) {
    return v_in_register(style.order_for_halves ? v_reorder_groups(codes, style.order_for_halves)
                                                : codes);
}

CPU_INLINE void dot4_rows(dot4_style style, int x_rows, bool one_scale, const code4_table *table,
                          cpu_dot4 dot) {
    const vu first_codes = v_lane_numbers() * CODES_PER_LANE;
    const vu lane_scales = first_codes >> dot.scale_shift;
    const int64_t whole = dot.k - dot.k % STEP;
    const bool decodes_ahead = style.decodes_ahead && x_rows > 2;
    for (int64_t row = 0; row < dot.rows; row++) {
        const uint8_t *codes = dot.codes + row * dot.code_stride;
        const float *scales = dot.scales + row * dot.scale_stride;
        const int64_t ahead = dot.upcoming + row * (dot.k / 2) - codes;
        const vu *x = dot.x;
        vf sums[DOT_ROWS] = {{0}};
        whole_step next = {0};
        if (decodes_ahead && whole > 0)
            next = style.decode_whole(table, ordered_codes(style, v_load_words(codes)));
        for (int64_t at = 0; at < whole; at += STEP, codes += VECTOR_BYTES) {
            const float *first = scales + (at >> dot.scale_shift);
            const vf scale = one_scale ? (vf)v_splat(f32_bits(*first))
                                       : v_permute(v_load(first, KBIT_F32, 0), lane_scales);
            prefetch_at(codes, ahead);
            if (decodes_ahead) {
                const whole_step weights = next;
                const uint8_t *following = at + STEP < whole ? codes + VECTOR_BYTES : codes;
                next = style.decode_whole(table, ordered_codes(style, v_load_words(following)));
                style.step(x_rows, sums, &weights, scale, x);
            } else {
                dot4_step(style, x_rows, sums, table, ordered_codes(style, v_load_words(codes)),
                          scale, x);
            }
            x += (int64_t)x_rows * style.parts;
        }
        if (whole < dot.k) {
            /* The scales past the end are the next row's, and may be NaN. */
            const vi inside = (vi)first_codes < (int32_t)(dot.k - whole);
            const vf last =
                v_permute(v_load(scales, KBIT_F32, whole >> dot.scale_shift), lane_scales);
            prefetch_at(codes, ahead);
            dot4_step(style, x_rows, sums, table,
                      ordered_codes(style, v_load_groups(codes, dot.k - whole)),
                      (vf)((vi)last & inside), x);
        }
        if (x_rows == 1)
            sums[0] += sums[1];
        UNROLLED_FOR (int64_t i = 0; i < x_rows; i++)
            dot.sums[i * dot.sums_stride + row] +=
                v_sum(sums[i]) * (style.step ? style.unit : 1.0F);
    }
}

/* For one row of x. The vector units are the limit, and this leaves most of a nested scale's
 * decoding to the others. */
CPU_INLINE void dot4_nested_rows(dot4_style style, const code4_table *table, cpu_dot4 dot) {
    const cpu_weight4 weight = *dot.nested;
    const vf offset = (vf)v_splat(f32_bits(nested_term(weight.offsets, 0)));
    for (int64_t row = 0; row < dot.rows; row++) {
        const uint8_t *codes = dot.codes + row * dot.code_stride;
        const int64_t ahead = dot.upcoming + row * (dot.k / 2) - codes;
        const vu *x = dot.x;
        vf sums[DOT_ROWS] = {{0}};
        int64_t block = dot.first_block + row * dot.scale_stride;
        for (const int64_t last = block + dot.k / STEP; block < last;) {
            const vf factor = (vf)v_splat(f32_bits(nested_term(weight.factors, block)));
            const int64_t end = min64((block | (KBIT_NESTED_BLOCK - 1)) + 1, last);
            for (; block < end; block++, codes += VECTOR_BYTES, x += style.parts) {
                const vf code =
                    (vf)v_splat(f32_bits(weight.scale_values[weight.scale_codes[block]]));
                prefetch_at(codes, ahead);
                dot4_step(style, 1, sums, table, v_in_register(v_load_words(codes)),
                          v_fma(code, factor, offset), x);
            }
        }
        dot.sums[row] += v_sum(sums[0] + sums[1]) * (style.step ? style.unit : 1.0F);
    }
}

CPU_INLINE void dot4_ordered_rows(dot4_style style, int x_rows, const code4_table *table,
                                  const cpu_dot4 *dot) {
    if (style.order_for_halves && dot->scale_shift == GROUP_SHIFT - 1) {
        dot4_rows(style, x_rows, false, table, *dot);
        return;
    }
    style.order_for_halves = NULL;
    if (STEP >> dot->scale_shift <= 1)
        dot4_rows(style, x_rows, true, table, *dot);
    else
        dot4_rows(style, x_rows, false, table, *dot);
}

CPU_INLINE void multiply_dot4(const cpu_dot4 *dot, code4_table table, dot4_style style) {
    if (STEP_IS_BLOCK && dot->nested) {
        dot4_nested_rows(style, &table, *dot);
        return;
    }
    WITH_DOT_ROWS(dot->x_rows, dot4_ordered_rows(style, ROWS, &table, dot));
}

/* `order` is as v_step_order. */
CPU_INLINE void arrange_f32(float *restrict arranged, const float *restrict x,
                            int (*order)(int part, int lane)) {
    UNROLLED_FOR (int part = 0; part < CODES_PER_LANE; part++) {
        UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
            arranged[part * LANES + lane] = x[order(part, lane)];
    }
}

/* sums + the dot product of `width` values of w and of x */
typedef vu (*int8_product)(vu sums, const int8_t *w, const int8_t *x);

CPU_INLINE void dot_int8_rows(int8_product product, int64_t width, int32_t *out, int64_t out_stride,
                              const int8_t *x, int64_t x_stride, int x_rows, const int8_t *w,
                              int64_t count) {
    vu sums[DOT_ROWS] = {{0}};
    const int64_t whole = count - count % CACHE_LINE;
    for (int64_t line = 0; line < whole; line += CACHE_LINE) {
        prefetch_at(w, line + INT8_PREFETCH_BYTES);
        UNROLLED_FOR (int64_t at = 0; at < CACHE_LINE; at += width) {
            UNROLLED_FOR (int64_t row = 0; row < x_rows; row++)
                sums[row] = product(sums[row], w + line + at, x + row * x_stride + line + at);
        }
    }
    UNROLLED_FOR (int64_t row = 0; row < x_rows; row++) {
        uint32_t sum = 0;
        for (int lane = 0; lane < LANES; lane++)
            sum += sums[row][lane];
        for (int64_t at = whole; at < count; at++)
            sum += (uint32_t)(w[at] * x[row * x_stride + at]);
        out[row * out_stride] = (int32_t)sum;
    }
}

#endif
