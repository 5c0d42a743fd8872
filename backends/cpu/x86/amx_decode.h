/* How the dot kernel on AMX decodes a group of codes to bf16: one permutation of bytes looks them
 * up in a codebook that is already scaled. */
#ifndef KBIT_CPU_X86_AMX_DECODE_H
#define KBIT_CPU_X86_AMX_DECODE_H

#include "backends/cpu/vector/scales.h"
#include "backends/cpu/x86/amx.h"

enum { A_AND_B_OR_C = 0xea };

/* About half a unit of bf16, so that cutting the low bits off a product rounds it. Its products
 * with small whole numbers are exact. */
#define HALF_UNIT_MORE 0x1.00b8p0F
#define LOWER_HALVES 0x3333333333333333U /* the bytes of each word */

/* What the 64 bytes of a scaled codebook are. */
typedef enum {
    TABLE_F32,         /* of which the upper halves are taken */
    TABLE_INTERLEAVED, /* for each code, its bf16 in each half of the group */
    TABLE_JOINED,      /* for each half of the group, the bf16 of each code */
} table_layout;

typedef struct {
    vf values;
    vu starts, nibble_bits, value_bytes;
} decoder;

/* Each 64 bits of a decoded group come from 16 bits of its codes, from their two halves in turn.
 * Both bytes of a value get its nibble times the table's stride, and then their own place. */
CPU_INLINE decoder decoder_for(const float *values, table_layout layout) {
    const vu lanes = v_lane_numbers();
    const vu half = lanes / 2 % 2;
    const uint32_t stride_shift = layout == TABLE_JOINED ? 1 : 2;
    const vu nibbles = (lanes / 4 * 16 + lanes % 2 * 8) * 0x01010101U + 0x40400404U;
    decoder d = {.values = v_load(values, KBIT_F32, 0) * HALF_UNIT_MORE,
                 .starts = nibbles - stride_shift * 0x01010101U,
                 .nibble_bits = v_splat(0x0f0f0f0fU << stride_shift),
                 .value_bytes = v_splat(0x03020302U)};
    if (layout != TABLE_F32)
        d.value_bytes = 0x01000100U + half * (layout == TABLE_JOINED ? 0x20202020U : 0x02020202U);
    /* Or else gcc builds them anew for each row. */
    __asm__("" : "+v"(d.starts), "+v"(d.nibble_bits), "+v"(d.value_bytes));
    return d;
}

CPU_INLINE __m512i table_indices(const decoder *d, const uint8_t *codes) {
    const __m512i windows =
        _mm512_multishift_epi64_epi8((__m512i)d->starts, broadcast_group(codes));
    return _mm512_ternarylogic_epi32(windows, (__m512i)d->nibble_bits, (__m512i)d->value_bytes,
                                     A_AND_B_OR_C);
}

/* The next scales and zeros of each row. Those of whole rows would not stay in the first-level
 * cache, and no codes would be fetched while they were decoded. */
typedef struct {
    _Alignas(CACHE_LINE) float scales[SIDE][SCALE_BATCH];
    float zeros[SIDE][SCALE_BATCH];
} scale_batch;

/* `first` counts the scales of a row. */
CPU_INLINE void fetch_batch(scale_batch *restrict batch, cpu_dot4 dot, int64_t first) {
    const bool has_zeros = dot.zeros;
    const int64_t stride = dot.scale_stride;
    if (!dot.stored) {
        for (int64_t row = 0; row < dot.rows; row++) {
            memcpy(batch->scales[row], dot.scales + row * stride + first, sizeof *batch->scales);
            if (has_zeros)
                memcpy(batch->zeros[row], dot.zeros + row * stride + first, sizeof *batch->zeros);
        }
        return;
    }
    const cpu_weight4 weight = *dot.stored;
    weight4_block block = {.number = dot.first_block + first, .row = dot.first_block / stride};
    for (int64_t row = 0; row < dot.rows; row++, block.number += stride, block.row++)
        fetch_scale_batch(batch->scales[row], has_zeros ? batch->zeros[row] : NULL, &weight, block);
}

/* How much of a step there is, for the rest is decoded as zeros, and where its scales are. */
typedef struct {
    int64_t rows, groups;
    int scale_shift;
    const scale_batch *batch;
    /* Or else they are bytes of this weight: nested scales, or else indices into `codebooks`. */
    const cpu_weight4 *weight;
    const __m256i *codebooks;
    float offset;
    bool has_zeros, has_one_scale, in_halves;
} step_form;

/* The codebook times the scale of half a group. `first` is the row's first block in this step, or
 * its place in the batch. */
CPU_INLINE vf scaled_codebook(const decoder *d, step_form form, int64_t row, uint64_t first,
                              int64_t half) {
    const int64_t within = form.has_one_scale ? 0 : half * HALF_GROUP >> form.scale_shift;
    if (!form.batch) {
        const float code = form.weight->scale_values[(form.weight->scale_codes + first)[within]];
        return v_fma(X86(set1_ps)(code),
                     d->values * form.weight->factors.values[first / KBIT_NESTED_BLOCK],
                     d->values * form.offset);
    }
    const float *scales = form.batch->scales[0] + first, *zeros = form.batch->zeros[0] + first;
    const int64_t at = row * SCALE_BATCH + within;
    if (!form.has_zeros)
        return d->values * scales[at];
    return v_fma(X86(set1_ps)(zeros[at]), X86(set1_ps)(-HALF_UNIT_MORE), d->values) * scales[at];
}

CPU_INLINE __m512i group_table(const decoder *d, step_form form, int64_t row, uint64_t first,
                               int64_t group) {
    if (form.codebooks) {
        const uint8_t *codes = form.weight->scale_codes + first;
        return _mm512_inserti64x4(_mm512_castsi256_si512(form.codebooks[codes[2 * group]]),
                                  form.codebooks[codes[2 * group + 1]], 1);
    }
    const __m512i table = (__m512i)scaled_codebook(d, form, row, first, 2 * group);
    if (!form.in_halves)
        return table;
    return _mm512_mask_shuffle_epi8((__m512i)scaled_codebook(d, form, row, first, 2 * group + 1),
                                    LOWER_HALVES, table,
                                    (__m512i)(v_lane_numbers() % 4 * 0x0404U + 0x0302U));
}

CPU_INLINE vu decode_group(const decoder *d, step_form form, const uint8_t *codes, int64_t row,
                           uint64_t first, int64_t group) {
    return (vu)_mm512_permutexvar_epi8(table_indices(d, codes + group * CODE_GROUP / 2),
                                       group_table(d, form, row, first, group));
}

#endif
