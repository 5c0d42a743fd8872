/* The walk over a region of codes, for any way of decoding a group. */
#ifndef KBIT_CPU_VECTOR_DECODE4_H
#define KBIT_CPU_VECTOR_DECODE4_H

#include "backends/cpu/vector/bytes.h"
#include "backends/cpu/vector/scales.h"

enum { GROUP_PAIR = 2 * CODE_GROUP };

typedef void (*group_decoder)(void *dst, kbit_dtype dtype, const code4_table *table,
                              const uint8_t *codes, code_group group);

typedef struct {
    group_decoder decode;
    kbit_dtype dtype;
    int64_t span; /* values that share a scale: one or two groups */
    bool has_byte_scales;
} decode_style;

/* Each row of the region starts and ends on a multiple of the span. */
CPU_INLINE void decode_spans(decode_style style, void *dst, int64_t dst_stride,
                             const cpu_weight4 *stored, cpu_region region) {
    const code4_table table = v_table(stored->values);
    cpu_weight4 weight = *stored;
    weight.traits = 0;
    weight.zero_points = NULL;
    weight.scale_dtype = KBIT_F32;
    if (style.has_byte_scales)
        weight.scales = NULL;
    else if (!weight.scales)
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
                style.decode(out, style.dtype, &table, codes,
                             (code_group){GROUP_HIGH_FIRST, {scale, scale}, 0});
                codes += CODE_GROUP / 2;
                out = output_at(out, style.dtype, CODE_GROUP);
            }
        }
    }
}

CPU_INLINE void decode_aligned(group_decoder decode, kbit_dtype dtype, int64_t span, void *dst,
                               int64_t dst_stride, const cpu_weight4 *weight, cpu_region region) {
    if (weight->scales)
        decode_spans((decode_style){decode, dtype, span, false}, dst, dst_stride, weight, region);
    else
        decode_spans((decode_style){decode, dtype, span, true}, dst, dst_stride, weight, region);
}

CPU_INLINE bool is_in_pairs(const cpu_weight4 *weight, const cpu_region *region) {
    const int64_t block_size = (int64_t)1 << weight->block_shift;
    return (region->first | region->stride | region->columns | block_size) % GROUP_PAIR == 0;
}

/* For bitsandbytes' formats, whose scales cost least when each is decoded as it is needed. */
CPU_INLINE void decode_flat(group_decoder decode, void *dst, kbit_dtype dtype, int64_t dst_stride,
                            const cpu_weight4 *weight, const cpu_region *region) {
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

typedef struct {
    group_decoder decode;
    kbit_dtype dtype;
    group_kind kind;
    const code4_table *table;
    const cpu_weight4 *weight;
} block_walk;

/* Where a walk has got to. */
typedef struct {
    void *out;
    const uint8_t *codes;
    int64_t ahead; /* bytes */
} walk_place;

CPU_INLINE void decode_next(block_walk walk, walk_place *place, const float *scales,
                            const float *zero) {
    const code_group group = {walk.kind,
                              {scales[0], scales[walk.kind == GROUP_IN_HALVES]},
                              walk.kind == GROUP_WITH_ZERO ? *zero : 0.0F};
    prefetch_at(place->codes, place->ahead);
    walk.decode(place->out, walk.dtype, walk.table, place->codes, group);
    place->codes += has_byte_codes(walk.kind) ? CODE_GROUP : CODE_GROUP / 2;
    place->out = output_at(place->out, walk.dtype, CODE_GROUP);
}

/* Whole groups, from the start of one. */
CPU_INLINE void decode_blocks(block_walk walk, walk_place place, weight4_block block,
                              int64_t groups) {
    const int64_t size = walk.weight->block_size;
    const int64_t group_scales = walk.kind == GROUP_IN_HALVES ? 2 : 1;
    for (; groups > 0; block.number += SCALE_BATCH) {
        float scales[SCALE_BATCH], zeros[SCALE_BATCH];
        fetch_scale_batch(scales, walk.kind == GROUP_WITH_ZERO ? zeros : NULL, walk.weight, block);
        if (walk.kind == GROUP_IN_HALVES || (size == CODE_GROUP && !has_byte_codes(walk.kind))) {
            const int64_t run = min64(SCALE_BATCH / group_scales, groups);
            for (int64_t i = 0; i < run; i++)
                decode_next(walk, &place, scales + i * group_scales, zeros + i);
            groups -= run;
            continue;
        }
        for (int64_t i = 0; i < SCALE_BATCH && groups > 0; i++, block.left = size) {
            const int64_t run = min64(block.left >> GROUP_SHIFT, groups);
            const float scale = scales[i];
            const float zero = walk.kind == GROUP_WITH_ZERO ? zeros[i] : 0.0F;
            for (int64_t group = 0; group < run; group++)
                decode_next(walk, &place, &scale, &zero);
            groups -= run;
        }
    }
}

/* Each row of the region is whole groups, and starts one. */
CPU_INLINE void decode_rows(block_walk walk, group_kind kind, void *dst, int64_t dst_stride,
                            cpu_region region) {
    const cpu_weight4 *weight = walk.weight;
    const int code_shift = !has_byte_codes(kind);
    weight4_block block = weight4_block_of(weight, region.first);
    walk.kind = kind;
    for (int64_t row = 0; row < region.rows; row++) {
        const int64_t first = region.first + row * region.stride;
        const int64_t upcoming = region.first + region.ahead + row * region.ahead_stride;
        if (!(weight->traits & TRAIT_ROW_BLOCKS))
            block = weight4_block_of(weight, first);
        weight4_prefetch_scale(weight, upcoming);
        decode_blocks(walk,
                      (walk_place){output_at(dst, walk.dtype, row * dst_stride),
                                   weight->codes + (first >> code_shift),
                                   (upcoming - first) >> code_shift},
                      block, region.columns >> GROUP_SHIFT);
        block.number += weight->row_blocks;
        block.row++;
    }
}

CPU_INLINE group_kind kind_of(const cpu_weight4 *weight) {
    if (weight->traits & TRAITS_OF_BYTE_CODES)
        return weight->traits & TRAIT_FP8_CODES ? GROUP_FP8 : GROUP_INT8;
    if (weight->zero_points)
        return GROUP_WITH_ZERO;
    return weight->block_size == HALF_GROUP ? GROUP_IN_HALVES : GROUP_LOW_FIRST;
}

/* The columns of a region that are whole groups in every row; there may be none. */
CPU_INLINE cpu_region whole_groups_of(const cpu_weight4 *weight, cpu_region region) {
    const bool has_rows = weight->traits & TRAIT_ROW_BLOCKS;
    const bool suits = has_rows ? weight->block_size % CODE_GROUP == 0 || weight->row_blocks == 1 ||
                                      kind_of(weight) == GROUP_IN_HALVES
                                : region.rows == 1 || region.stride % CODE_GROUP == 0;
    const int64_t column = has_rows ? region.first % weight->row_length : region.first;
    const int64_t head = min64(suits ? -column & (CODE_GROUP - 1) : INT64_MAX, region.columns);
    region.first += head;
    region.columns = (region.columns - head) & -CODE_GROUP;
    return region;
}

CPU_INLINE void decode_packed(group_decoder decode, void *dst, kbit_dtype dtype, int64_t dst_stride,
                              const cpu_weight4 *weight, const cpu_region *region) {
    const code4_table table = v_table(weight->values);
    const block_walk walk = {.decode = decode, .dtype = dtype, .table = &table, .weight = weight};
    const cpu_region body = whole_groups_of(weight, *region);
    const int64_t head = body.first - region->first;
    const int64_t done = head + body.columns;
    void *out = output_at(dst, dtype, head);
    switch (kind_of(weight)) {
#define KIND_CASE(kind)                                                                            \
    case kind:                                                                                     \
        decode_rows(walk, kind, out, dst_stride, body);                                            \
        break
        KIND_CASE(GROUP_LOW_FIRST);
        KIND_CASE(GROUP_WITH_ZERO);
        KIND_CASE(GROUP_IN_HALVES);
        KIND_CASE(GROUP_INT8);
        KIND_CASE(GROUP_FP8);
#undef KIND_CASE
    default:
        __builtin_unreachable();
    }
    if (head)
        portable_decode4(dst, dtype, dst_stride, weight,
                         &(cpu_region){region->first, region->stride, region->rows, head, 0, 0});
    if (done < region->columns)
        portable_decode4(output_at(dst, dtype, done), dtype, dst_stride, weight,
                         &(cpu_region){region->first + done, region->stride, region->rows,
                                       region->columns - done, 0, 0});
}

CPU_INLINE void decode_region(group_decoder decode, void *dst, kbit_dtype dtype, int64_t dst_stride,
                              const cpu_weight4 *weight, const cpu_region *region) {
    if (weight4_fits(weight, TRAIT_NESTED_OFFSETS))
        decode_flat(decode, dst, dtype, dst_stride, weight, region);
    else
        decode_packed(decode, dst, dtype, dst_stride, weight, region);
}

#endif
