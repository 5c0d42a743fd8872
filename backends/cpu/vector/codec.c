/* Conversions and the 8-bit codec, with the same bits as the portable tier. */
#include "backends/cpu/vector/codec.h"

#include "backends/cpu/vector/scales.h"
#include "backends/cpu/vector/vector.h"

enum { SEARCH_VALUES = 256 };

CPU_INLINE void convert(void *dst, kbit_dtype to, const void *src, kbit_dtype from, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        v_store(dst, to, i, v_load(src, from, i));
}

static void widen(float *dst, const void *src, kbit_dtype dtype, int64_t count) {
    const int64_t whole = count - count % LANES;
    WITH_DTYPE(dtype, convert(dst, KBIT_F32, src, DTYPE, whole));
    if (whole < count)
        portable_widen(dst + whole, input_at(src, dtype, whole), dtype, count - whole);
}

static void narrow(void *dst, kbit_dtype dtype, const float *src, int64_t count) {
    const int64_t whole = count - count % LANES;
    WITH_DTYPE(dtype, convert(dst, DTYPE, src, KBIT_F32, whole));
    if (whole < count)
        portable_narrow(output_at(dst, dtype, whole), dtype, src + whole, count - whole);
}

/* The first half of code_by_bucket: where each entry is, and what to add to it. */
CPU_INLINE void find_buckets(uint32_t *buckets, uint32_t *addends, const void *src,
                             kbit_dtype dtype, int64_t count, code_search search, float factor,
                             bool is_signed) {
    const vi smallest = (vi)v_splat(search.smallest);
    for (int64_t at = 0; at < count; at += LANES) {
        /* Without a sign, negative values are below `smallest` as integers too. */
        const vi bits = (vi)(v_load(src, dtype, at) * factor);
        const vu negative = is_signed ? (vu)(bits >> 31) : v_splat(0);
        const vi magnitude = is_signed ? bits & (int32_t)F32_MAGNITUDE : bits;
        const vu above = (vu)(v_max(magnitude, smallest) - smallest);
        v_store_words(buckets + at,
                      (above >> v_splat(search.shift)) + (negative & search.negative_start));
        v_store_words(addends + at, above ^ negative);
    }
}

/* In two passes: in one, the chain from value to code is too long to overlap with the next. */
CPU_INLINE void encode8(uint8_t *codes, const void *src, kbit_dtype dtype, int64_t count,
                        const code_table *table, code_limits limits, float factor) {
    const code_search search = table->search;
    const vu shift = v_splat(search.shift);
    for (int64_t first = 0; first < count; first += SEARCH_VALUES) {
        _Alignas(VECTOR_BYTES) uint32_t buckets[SEARCH_VALUES], addends[SEARCH_VALUES];
        const int64_t span = min64(SEARCH_VALUES, count - first);
        const void *values = input_at(src, dtype, first);
        if (search.lowest < 0.0F)
            find_buckets(buckets, addends, values, dtype, span, search, factor, true);
        else
            find_buckets(buckets, addends, values, dtype, span, search, factor, false);
        for (int64_t at = 0; at < span; at += CODE_GROUP) {
            vu group[GROUP_VECTORS];
            UNROLLED_FOR (int64_t i = 0; i < GROUP_VECTORS; i++) {
                const vu entry =
                    (vu)v_gather((const float *)table->buckets, buckets + at + i * LANES);
                group[i] = (entry + v_load_words(addends + at + i * LANES)) >> shift;
            }
            if (limits.last_negative != no_code_limits().last_negative) {
                UNROLLED_FOR (int64_t i = 0; i < GROUP_VECTORS; i++) {
                    const vi is_negative = v_load(values, dtype, at + i * LANES) < 0.0F;
                    group[i] = v_min_words(
                        group[i], v_choose(is_negative, v_splat(limits.last_negative), group[i]));
                }
            }
            if (limits.first_positive != no_code_limits().first_positive) {
                UNROLLED_FOR (int64_t i = 0; i < GROUP_VECTORS; i++) {
                    const vi is_positive = v_load(values, dtype, at + i * LANES) > 0.0F;
                    group[i] = v_max_words(group[i], (vu)is_positive & limits.first_positive);
                }
            }
            v_store_codes8(codes + first + at, group);
        }
    }
}

static float quantize8(uint8_t *codes, const void *src, kbit_dtype dtype, int64_t count,
                       const code_table *table, code_limits limits) {
    const int64_t whole = count - count % CODE_GROUP;
    int64_t largest = 0;
    WITH_DTYPE(dtype, largest = largest_magnitude(src, DTYPE, whole));
    if (whole < count)
        largest =
            max64(largest, portable_largest(input_at(src, dtype, whole), dtype, count - whole));
    const float absmax = absmax_unless_idle(absmax_from_bits((uint32_t)largest), limits.idle);
    const block_scaling scaling = block_scaling_for(absmax, 1.0F);
    const bool is_usual = f32_is_finite(absmax) && (scaling.boost == 1.0F || absmax == 0.0F);
    const int64_t done = is_usual && table->search.bucket_count ? whole : 0;
    WITH_DTYPE(dtype, encode8(codes, src, DTYPE, done, table, limits, scaling.factor));
    if (done < count)
        portable_encode8(codes + done, input_at(src, dtype, done), dtype, count - done, table,
                         limits, absmax);
    return absmax;
}

CPU_INLINE void decode8_vectors(void *dst, kbit_dtype dtype, const uint8_t *codes, int64_t count,
                                const float *values, float scale) {
    for (int64_t i = 0; i < count; i += LANES)
        v_store(dst, dtype, i, v_look_up8(values, codes + i) * scale);
}

static void decode8(void *dst, kbit_dtype dtype, const uint8_t *codes, int64_t count,
                    const float *values, float scale) {
    const int64_t whole = count - count % LANES;
    WITH_DTYPE(dtype, decode8_vectors(dst, DTYPE, codes, whole, values, scale));
    if (whole < count)
        portable_decode8(output_at(dst, dtype, whole), dtype, codes + whole, count - whole, values,
                         scale);
}

static void nested_scales(float *scales, const cpu_weight4 *weight, int64_t first, int64_t count) {
    decode_nested_scales(v_look_up8, scales, weight, first, count);
}

static void stored_scales(float *scales, const cpu_weight4 *weight, weight4_block block,
                          int64_t count) {
    decode_scales(scales, weight, block, count);
}

static void zeros_of(float *zeros, const uint8_t *zero_points, int64_t count) {
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES)
        v_store(zeros, KBIT_F32, at, v_zeros(zero_points + at));
    portable_zeros(zeros + at, zero_points + at, count - at);
}

void TIERED(cpu_fill_codec)(cpu_kernels *kernels) {
    kernels->values.widen = widen;
    kernels->values.narrow = narrow;
    kernels->codec.quantize8 = quantize8;
    kernels->codec.scales = stored_scales;
    kernels->codec.zeros = zeros_of;
    kernels->codec.nested_scales = nested_scales;
    kernels->codec.decode8 = decode8;
}
