/* The walk over a region of 4-bit codes, for any way of decoding a group. */
#ifndef KBIT_CPU_VECTOR_DECODE4_H
#define KBIT_CPU_VECTOR_DECODE4_H

#include CPU_VECTOR_HEADER
#include "backends/cpu/kernels/portable.h"

enum { GROUP_PAIR = 2 * CODE_GROUP };

typedef void (*group_decoder)(void *dst, kbit_dtype dtype, const code4_table *table,
                              const uint8_t *codes, float scale);

typedef struct {
    group_decoder decode;
    kbit_dtype dtype;
    int64_t span; /* values that share a scale: one or two groups */
    enum { SCALES_F32, SCALES_BYTES, SCALES_EITHER } scales;
    bool low_nibble_first;
} decode_style;

/* The group decoders take the high nibble first. */
CPU_INLINE void decode_in_order(decode_style style, void *dst, const code4_table *table,
                                const uint8_t *codes, float scale) {
    typedef uint32_t group_words __attribute__((vector_size(CODE_GROUP / 2)));
    group_words swapped;
    if (style.low_nibble_first) {
        memcpy(&swapped, codes, sizeof swapped);
        swapped = (swapped >> 4 & 0x0f0f0f0fU) | (swapped << 4 & 0xf0f0f0f0U);
        codes = (const uint8_t *)&swapped;
    }
    style.decode(dst, style.dtype, table, codes, scale);
}

/* Each row of the region starts and ends on a multiple of the span. */
CPU_INLINE void decode_spans(decode_style style, void *dst, int64_t dst_stride,
                             const cpu_weight4 *stored, cpu_region region) {
    const code4_table table = v_table(stored->values);
    cpu_weight4 weight = *stored;
    if (style.scales == SCALES_BYTES)
        weight.scales = NULL;
    else if (style.scales == SCALES_F32 && !weight.scales)
        __builtin_unreachable();
    for (int64_t row = 0; row < region.rows; row++) {
        const int64_t first = region.first + row * region.stride;
        const int64_t upcoming = region.first + region.ahead + row * region.ahead_stride;
        const uint8_t *codes = weight.codes + (first >> 1);
        void *out = output_at(dst, style.dtype, row * dst_stride);
        weight4_prefetch_scale(&weight, upcoming);
        for (int64_t at = first; at < first + region.columns; at += style.span) {
            const float scale = weight4_flat_scale(&weight, at >> weight.block_shift);
            prefetch_at(codes, (upcoming - first) >> 1);
            UNROLLED_FOR (int64_t i = 0; i < style.span; i += CODE_GROUP) {
                decode_in_order(style, out, &table, codes, scale);
                codes += CODE_GROUP / 2;
                out = output_at(out, style.dtype, CODE_GROUP);
            }
        }
    }
}

CPU_INLINE void decode_aligned(group_decoder decode, kbit_dtype dtype, int64_t span, void *dst,
                               int64_t dst_stride, const cpu_weight4 *weight, cpu_region region) {
    if (weight->traits & TRAIT_LOW_NIBBLE_FIRST)
        decode_spans((decode_style){decode, dtype, CODE_GROUP, SCALES_EITHER, true}, dst,
                     dst_stride, weight, region);
    else if (weight->scales)
        decode_spans((decode_style){decode, dtype, span, SCALES_F32, false}, dst, dst_stride,
                     weight, region);
    else
        decode_spans((decode_style){decode, dtype, span, SCALES_BYTES, false}, dst, dst_stride,
                     weight, region);
}

CPU_INLINE bool is_in_pairs(const cpu_weight4 *weight, const cpu_region *region) {
    const int64_t block_size = (int64_t)1 << weight->block_shift;
    return (region->first | region->stride | region->columns | block_size) % GROUP_PAIR == 0;
}

CPU_INLINE void decode_region(group_decoder decode, void *dst, kbit_dtype dtype, int64_t dst_stride,
                              const cpu_weight4 *weight, const cpu_region *region) {
    if (!weight4_fits(weight, FLAT_TRAITS)) {
        for (int64_t row = 0; row < region->rows; row++)
            portable_decode4_run(output_at(dst, dtype, row * dst_stride), dtype, weight,
                                 region->first + row * region->stride, region->columns);
        return;
    }
    if (is_in_pairs(weight, region)) {
        decode_aligned(decode, dtype, GROUP_PAIR, dst, dst_stride, weight, *region);
        return;
    }
    for (int64_t row = 0; row < region->rows; row++) {
        const int64_t first = region->first + row * region->stride;
        const int64_t head = min64(round_up(first, CODE_GROUP) - first, region->columns);
        const int64_t tail = (region->columns - head) % CODE_GROUP;
        const cpu_region body = {.first = first + head,
                                 .rows = 1,
                                 .columns = region->columns - head - tail,
                                 .ahead =
                                     region->ahead + row * (region->ahead_stride - region->stride)};
        void *out = output_at(dst, dtype, row * dst_stride);
        if (head)
            portable_decode4_run(out, dtype, weight, first, head);
        decode_aligned(decode, dtype, CODE_GROUP, output_at(out, dtype, head), 0, weight, body);
        if (tail)
            portable_decode4_run(output_at(out, dtype, head + body.columns), dtype, weight,
                                 body.first + body.columns, tail);
    }
}

#endif
