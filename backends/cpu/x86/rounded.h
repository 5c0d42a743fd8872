/* What the kernels for int8 activations share, at either vector width. A step of values is kept
 * as the codes unpack: a vector of bytes for the even values, then one for the odd. */
#ifndef KBIT_CPU_X86_ROUNDED_H
#define KBIT_CPU_X86_ROUNDED_H

#include "backends/cpu/x86/whole.h"

/* Stands for any smaller largest magnitude, so that dividing by it gives a finite factor. */
#define SMALLEST_TOP 0x1p-115F

/* A NaN stays one, and so reaches the result through the scale. */
CPU_INLINE vf v_usable_top(vu largest) {
    return (vf)v_max_words(largest, v_splat(f32_bits(SMALLEST_TOP)));
}

CPU_INLINE vu v_look_up_nibbles(vu table, vu codes, int odd) {
    return (vu)X86(shuffle_epi8)((vx)table, (vx)((odd ? codes : codes >> 4) & 0x0f0f0f0fU));
}

/* The codebook as int16 with FRACTION_BITS below the point, the same in every 128 bits. */
typedef struct {
    vx halves[2];
    float unit; /* what 1 stands for */
} whole_codebook;

enum { FRACTION_BITS = 4, FULL_RATIO = 1 << (15 - FRACTION_BITS) };

CPU_INLINE whole_codebook whole_codebook_of(const float *values) {
    vu largest = {0};
    UNROLLED_FOR (int at = 0; at < CODES4; at += LANES)
        largest = v_max_words(largest, v_magnitude(v_load(values, KBIT_F32, at)));
    const float top = v_usable_top(v_splat(v_largest_word(largest)))[0];
    const float factor = (INT8_MAX << FRACTION_BITS) / top;
    whole_codebook book = {.unit = top / INT8_MAX};
    UNROLLED_FOR (int64_t half = 0; half < 2; half++) {
        const __m256i words = _mm256_cvtps_epi32(_mm256_loadu_ps(values + 8 * half) * factor);
        book.halves[half] = v_repeat_128(
            _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
    }
    return book;
}

/* For each 128 bits, the codebook times ratio / FULL_RATIO as int8. A ratio is 16 bits. */
CPU_INLINE vu byte_tables(const whole_codebook *book, vx ratios) {
    return (vu)X86(packs_epi16)(X86(mulhrs_epi16)(book->halves[0], ratios),
                                X86(mulhrs_epi16)(book->halves[1], ratios));
}

/* A step of activations for a dot kernel. Each lane, of eight values, has a scale of its own. */
typedef struct {
    vu bytes[2];
    vu excess; /* to take off, since the weights get INT8_OFFSET added */
    vf scales;
} rounded_step;

CPU_INLINE int lane_order(int part, int lane) {
    return CODES_PER_LANE * lane + part;
}

/* Leaves `excess` to the caller. */
CPU_INLINE rounded_step round_step(const float *x, float limit) {
    vf parts[CODES_PER_LANE];
    arrange_f32((float *)parts, x, lane_order);
    const vf top = v_usable_top(v_largest_of(parts));
    const vf factor = limit / top;
    rounded_step step = {.scales = top * (1 / limit)};
    UNROLLED_FOR (int i = 0; i < CODES_PER_LANE; i++)
        step.bytes[i % 2] |= (v_nearest(parts[i] * factor) & 0xffU) << 8 * (i / 2);
    return step;
}

#define BYTE_OFFSETS 0x80808080U

/* Each lane's dot product of two vectors of offset weights with a step, as int32. */
typedef vu (*step_product)(const vu weights[2], const rounded_step *x);

CPU_INLINE whole_step decode_to_bytes(const code4_table *table, vu codes) {
    const vu bytes = v_load_words(table);
    return (whole_step){{v_look_up_nibbles(bytes, codes, 0), v_look_up_nibbles(bytes, codes, 1)}};
}

CPU_INLINE void rounded_dot_step(step_product product, int x_rows, vf sums[DOT_ROWS],
                                 const whole_step *weights, vf scales, const vu *x) {
    UNROLLED_FOR (int row = 0; row < x_rows; row++) {
        const rounded_step *step = (const rounded_step *)x + row;
        sums[row] = v_fma(v_real(product(weights->parts, step)), step->scales * scales, sums[row]);
    }
}

CPU_INLINE void multiply_rounded_dots(const cpu_dot4 *dot, dot4_stepper step) {
    const whole_codebook book = whole_codebook_of(dot->values);
    code4_table table = {0};
    v_store_words(&table, byte_tables(&book, X86(set1_epi16)(FULL_RATIO)) ^ BYTE_OFFSETS);
    multiply_dot4(dot, table,
                  (dot4_style){.parts = sizeof(rounded_step) / VECTOR_BYTES,
                               .decode_whole = decode_to_bytes,
                               .step = step,
                               .unit = book.unit,
                               .decodes_ahead = true});
}

CPU_INLINE cpu_dot4_kernel rounded_dot_kernel(const char *name, int64_t max_rows,
                                              void (*arrange)(void *, const float *),
                                              void (*multiply)(const cpu_dot4 *)) {
    return dot4_kernel(name, max_rows, sizeof(rounded_step) / VECTOR_BYTES, arrange, multiply);
}

/* Adds the whole sums of one group to the real ones of a tile. */
CPU_INLINE void add_group(const cpu_tile *tile, int64_t group, int64_t vector, int64_t row,
                          vu whole) {
    const vf x_scales = v_load(tile->activation_notes, KBIT_F32,
                               (vector * NOTE_WORDS + NOTE_SCALES + group) * LANES);
    const vu w_scale =
        v_splat(tile->weights[row * PANEL_STRIDE + PANEL_WORDS + NOTE_SCALES + group]);
    float *out = (float *)tile->sums + vector * tile->sums_stride + row * LANES;
    const vf before = tile->accumulate || group ? v_load(out, KBIT_F32, 0) : (vf){0};
    v_store(out, KBIT_F32, 0, v_fma(v_real(whole), x_scales * (vf)w_scale, before));
}

CPU_INLINE void multiply_rounded_vectors(const cpu_tile tile, int vectors, cpu_word word,
                                         whole_product product) {
    const int64_t group_words = ROUNDED_GROUP / values_per_word(word);
    for (int64_t group = 0; group * group_words < tile.words; group++) {
        vu sums[2][TILE_ROWS] = {{{0}}};
        UNROLLED_FOR (int64_t v = 0; v < vectors; v++) {
            UNROLLED_FOR (int64_t row = 0; row < TILE_ROWS; row++)
                if (word == WORD_OFFSET_I8)
                    sums[v][row] -= v_load_words(tile.activation_notes +
                                                 (v * NOTE_WORDS + NOTE_EXCESS + group) * LANES);
        }
        multiply_words(&tile, vectors, group * group_words,
                       min64((group + 1) * group_words, tile.words), NULL, NULL, product, sums);
        UNROLLED_FOR (int64_t v = 0; v < vectors; v++) {
            UNROLLED_FOR (int64_t row = 0; row < TILE_ROWS; row++) {
                /* Or else gcc converts the sums' type in the loop, and spills them. */
                __asm__("" : "+v"(sums[v][row]));
                add_group(&tile, group, v, row, sums[v][row]);
            }
        }
    }
}

CPU_INLINE void multiply_rounded_tile(const cpu_tile *tile, cpu_word word, whole_product product) {
    if (tile->vectors == 2)
        multiply_rounded_vectors(*tile, 2, word, product);
    else
        multiply_rounded_vectors(*tile, 1, word, product);
}

CPU_INLINE cpu_tile_kernel rounded_tile_kernel(const char *name, cpu_word word,
                                               void (*multiply)(const cpu_tile *)) {
    cpu_tile_kernel kernel = tile_kernel(name, word, multiply);
    kernel.word_step = STEP / values_per_word(word);
    return kernel;
}

#endif
