/* Conversions and the 4-bit and 8-bit codecs, with the same bits as the portable tier. */
#include "backends/cpu/vector/decode4.h"
#include "backends/cpu/vector/vector.h"

enum {
    SEARCH_LEVELS = 4,
    BATCH_VALUES = 1024, /* whose scales are found before any is coded, to hide their latency */
    SEARCH_VALUES = 256,
    PREFETCH_BYTES = 4096,
};

/* Runs `call` with a constant DTYPE. */
#define WITH_DTYPE(dtype, call)                                                                    \
    do {                                                                                           \
        if ((dtype) == KBIT_F32) {                                                                 \
            const kbit_dtype DTYPE = KBIT_F32;                                                     \
            call;                                                                                  \
        } else if ((dtype) == KBIT_BF16) {                                                         \
            const kbit_dtype DTYPE = KBIT_BF16;                                                    \
            call;                                                                                  \
        } else {                                                                                   \
            const kbit_dtype DTYPE = KBIT_F16;                                                     \
            call;                                                                                  \
        }                                                                                          \
    } while (0)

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

/* Of whole groups. */
CPU_INLINE uint32_t largest_magnitude(const void *src, kbit_dtype dtype, int64_t count) {
    vu largest = {0};
    for (int64_t at = 0; at < count; at += CODE_GROUP) {
        vu group = {0};
        UNROLLED_FOR (int64_t i = 0; i < CODE_GROUP; i += LANES)
            group = v_max_words(group, (vu)v_load(src, dtype, at + i) & F32_MAGNITUDE);
        largest = v_max_words(largest, group);
    }
    return v_largest_word(largest);
}

CPU_INLINE vf normalize(block_scaling scaling, vf values) {
    return (values * scaling.boost) * scaling.factor;
}

/* A bisection: level l holds the 2^l thresholds that the comparisons before it can lead to. */
typedef struct {
    vf levels[SEARCH_LEVELS];
} search_tree;

static search_tree tree_for(kbit_type4 type) {
    float nf4[CODES4 - 1];
    nf4_thresholds(nf4);
    const float *thresholds = type == KBIT_NF4 ? nf4 : fp4_thresholds;
    search_tree tree = {0};
    for (int level = 0, gap = type == KBIT_NF4 ? CODES4 : CODES4 / 2; gap > 1; level++, gap /= 2)
        for (int lane = 0; lane < LANES; lane++)
            tree.levels[level][lane] = thresholds[lane % (1 << level) * gap + gap / 2 - 1];
    return tree;
}

CPU_INLINE vu rank_of(const search_tree *tree, int levels, vf values) {
    vu rank = (vu)(values > tree->levels[0]) & 1U;
    UNROLLED_FOR (int level = 1; level < levels; level++) {
        const vf thresholds = level + 1 < SEARCH_LEVELS ? v_permute4(tree->levels[level], rank)
                                                        : v_permute(tree->levels[level], rank);
        rank = rank + rank - (vu)(values > thresholds);
    }
    return rank;
}

CPU_INLINE vu codes4_of(const search_tree *tree, kbit_type4 type, vf values) {
    if (type == KBIT_NF4)
        return rank_of(tree, SEARCH_LEVELS, values);
    const vu rank = rank_of(tree, SEARCH_LEVELS - 1, (vf)((vu)values & F32_MAGNITUDE));
    return (v_splat(FP4_CODES_BY_RANK) >> 4 * rank & 0xfU) | ((vu)(values < 0.0F) & FP4_SIGN);
}

CPU_INLINE void encode4(uint8_t *codes, const void *src, kbit_dtype dtype, int64_t count,
                        const search_tree *tree, kbit_type4 type, float absmax) {
    if (!f32_is_finite(absmax)) {
        memset(codes, (int)(type == KBIT_NF4 ? NF4_ZERO_CODE : FP4_ZERO_CODE) * 0x11,
               (size_t)count / 2);
        return;
    }
    const block_scaling scaling = block_scaling_for(absmax, 1.0F);
    for (int64_t at = 0; at < count; at += CODE_GROUP, codes += CODE_GROUP / 2) {
        vu group[GROUP_VECTORS];
        for (int64_t line = 0; line < CODE_GROUP * dtype_bytes(dtype); line += CACHE_LINE)
            prefetch_at(input_at(src, dtype, at), PREFETCH_BYTES + line);
        UNROLLED_FOR (int64_t i = 0; i < GROUP_VECTORS; i++)
            group[i] =
                codes4_of(tree, type, normalize(scaling, v_load(src, dtype, at + i * LANES)));
        v_store_codes4(codes, group);
    }
}

CPU_INLINE void quantize4_blocks(uint8_t *codes, float *absmax, const void *src, kbit_dtype dtype,
                                 int64_t blocks, int64_t size, kbit_type4 type) {
    const search_tree tree = tree_for(type);
    const int64_t batch = ceil_div(BATCH_VALUES, size);
    for (int64_t first = 0; first < blocks; first += batch) {
        const int64_t end = min64(first + batch, blocks);
        for (int64_t i = first; i < end; i++)
            absmax[i] =
                absmax_from_bits(largest_magnitude(input_at(src, dtype, i * size), dtype, size));
        for (int64_t i = first; i < end; i++)
            encode4(codes + i * (size / 2), input_at(src, dtype, i * size), dtype, size, &tree,
                    type, absmax[i]);
    }
}

static void quantize4(uint8_t *codes, float *absmax, const void *src, kbit_dtype dtype,
                      int64_t count, int64_t block_size, kbit_type4 type) {
    const int64_t blocks = count / block_size;
    if (type == KBIT_NF4)
        WITH_DTYPE(dtype,
                   quantize4_blocks(codes, absmax, src, DTYPE, blocks, block_size, KBIT_NF4));
    else
        WITH_DTYPE(dtype,
                   quantize4_blocks(codes, absmax, src, DTYPE, blocks, block_size, KBIT_FP4));
    const int64_t done = blocks * block_size;
    portable_quantize4(codes + done / 2, absmax + blocks, input_at(src, dtype, done), dtype,
                       count - done, block_size, type);
}

CPU_INLINE void decode_group(void *dst, kbit_dtype dtype, const code4_table *table,
                             const uint8_t *codes, float scale) {
    vf values[GROUP_VECTORS];
    v_decode_group(values, table, codes, scale);
    UNROLLED_FOR (int64_t i = 0; i < GROUP_VECTORS; i++)
        v_store(dst, dtype, i * LANES, values[i]);
}

static void decode4(void *dst, kbit_dtype dtype, int64_t dst_stride, const cpu_weight4 *weight,
                    const cpu_region *region) {
    WITH_DTYPE(dtype, decode_region(decode_group, dst, DTYPE, dst_stride, weight, region));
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
                        const code_table *table, uint32_t last_negative, float factor) {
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
            if (last_negative != ANY_CODE) {
                UNROLLED_FOR (int64_t i = 0; i < GROUP_VECTORS; i++) {
                    const vi is_negative = v_load(values, dtype, at + i * LANES) < 0.0F;
                    group[i] = v_min_words(group[i],
                                           v_choose(is_negative, v_splat(last_negative), group[i]));
                }
            }
            v_store_codes8(codes + first + at, group);
        }
    }
}

static float quantize8(uint8_t *codes, const void *src, kbit_dtype dtype, int64_t count,
                       const code_table *table, uint32_t last_negative) {
    const int64_t whole = count - count % CODE_GROUP;
    int64_t largest = 0;
    WITH_DTYPE(dtype, largest = largest_magnitude(src, DTYPE, whole));
    if (whole < count)
        largest =
            max64(largest, portable_largest(input_at(src, dtype, whole), dtype, count - whole));
    const float absmax = absmax_from_bits((uint32_t)largest);
    const block_scaling scaling = block_scaling_for(absmax, 1.0F);
    const bool is_usual = f32_is_finite(absmax) && (scaling.boost == 1.0F || absmax == 0.0F);
    const int64_t done = is_usual && table->search.bucket_count ? whole : 0;
    WITH_DTYPE(dtype, encode8(codes, src, DTYPE, done, table, last_negative, scaling.factor));
    if (done < count)
        portable_encode8(codes + done, input_at(src, dtype, done), dtype, count - done, table,
                         last_negative, absmax);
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

void TIERED(cpu_fill_codec)(cpu_kernels *kernels) {
    kernels->widen = widen;
    kernels->narrow = narrow;
    kernels->quantize4 = quantize4;
    kernels->decode4 = decode4;

    kernels->quantize8 = quantize8;
    kernels->decode8 = decode8;
}
