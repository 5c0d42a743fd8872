/* The 4-bit codec for vectors of 8 lanes or more, with the same bits as the portable tier. */
#include "backends/cpu/vector/codec.h"
#include "backends/cpu/vector/decode4.h"
#include "backends/cpu/vector/vector.h"

enum {
    SEARCH_LEVELS = 4,
    BATCH_VALUES = 1024, /* whose scales are found before any is coded, to hide their latency */
    PREFETCH_BYTES = 4096,
};

CPU_INLINE vf normalize(block_scaling scaling, vf values) {
    return (values * scaling.boost) * scaling.factor;
}

/* A bisection: level l holds the 2^l thresholds that the comparisons before it can lead to. */
typedef struct {
    vf levels[SEARCH_LEVELS];
    uint32_t codes_by_rank, zero_code;
} search_tree;

static search_tree tree_for(const encoder4 *encoder) {
    const float *thresholds = encoder->thresholds;
    search_tree tree = {.codes_by_rank = encoder->codes_by_rank, .zero_code = encoder->zero_code};
    for (int level = 0, gap = (int)encoder->threshold_count + 1; gap > 1; level++, gap /= 2)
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

CPU_INLINE vu codes4_of(const search_tree *tree, bool has_sign_bit, vf values) {
    if (!has_sign_bit)
        return rank_of(tree, SEARCH_LEVELS, values);
    const vu rank = rank_of(tree, SEARCH_LEVELS - 1, (vf)((vu)values & F32_MAGNITUDE));
    return (v_splat(tree->codes_by_rank) >> 4 * rank & 0xfU) | ((vu)(values < 0.0F) & CODE4_SIGN);
}

CPU_INLINE void encode4(uint8_t *codes, const void *src, kbit_dtype dtype, int64_t count,
                        const search_tree *tree, bool has_sign_bit, float absmax) {
    if (!f32_is_finite(absmax)) {
        memset(codes, (int)tree->zero_code * 0x11, (size_t)count / 2);
        return;
    }
    const block_scaling scaling = block_scaling_for(absmax, 1.0F);
    for (int64_t at = 0; at < count; at += CODE_GROUP, codes += CODE_GROUP / 2) {
        vu group[GROUP_VECTORS];
        for (int64_t line = 0; line < CODE_GROUP * dtype_bytes(dtype); line += CACHE_LINE)
            prefetch_at(input_at(src, dtype, at), PREFETCH_BYTES + line);
        UNROLLED_FOR (int64_t i = 0; i < GROUP_VECTORS; i++)
            group[i] = codes4_of(tree, has_sign_bit,
                                 normalize(scaling, v_load(src, dtype, at + i * LANES)));
        v_store_codes4(codes, group);
    }
}

CPU_INLINE void quantize4_blocks(uint8_t *codes, float *absmax, const void *src, kbit_dtype dtype,
                                 int64_t blocks, int64_t size, const encoder4 *encoder,
                                 bool has_sign_bit) {
    const search_tree tree = tree_for(encoder);
    const int64_t batch = ceil_div(BATCH_VALUES, size);
    for (int64_t first = 0; first < blocks; first += batch) {
        const int64_t end = min64(first + batch, blocks);
        for (int64_t i = first; i < end; i++)
            absmax[i] =
                absmax_from_bits(largest_magnitude(input_at(src, dtype, i * size), dtype, size));
        for (int64_t i = first; i < end; i++)
            encode4(codes + i * (size / 2), input_at(src, dtype, i * size), dtype, size, &tree,
                    has_sign_bit, absmax[i]);
    }
}

static void quantize4(uint8_t *codes, float *absmax, const void *src, kbit_dtype dtype,
                      int64_t count, int64_t block_size, const encoder4 *encoder) {
    const int64_t blocks = count / block_size;
    if (!encoder->has_sign_bit)
        WITH_DTYPE(dtype,
                   quantize4_blocks(codes, absmax, src, DTYPE, blocks, block_size, encoder, false));
    else
        WITH_DTYPE(dtype,
                   quantize4_blocks(codes, absmax, src, DTYPE, blocks, block_size, encoder, true));
    const int64_t done = blocks * block_size;
    portable_quantize4(codes + done / 2, absmax + blocks, input_at(src, dtype, done), dtype,
                       count - done, block_size, encoder);
}

CPU_INLINE void decode_group(void *dst, kbit_dtype dtype, const code4_table *table,
                             const uint8_t *codes, code_group group) {
    vf values[GROUP_VECTORS];
    if (has_byte_codes(group.kind))
        decode_byte_group(values, codes, group);
    else
        v_decode_group(values, table, codes, group);
    UNROLLED_FOR (int64_t i = 0; i < GROUP_VECTORS; i++)
        v_store(dst, dtype, i * LANES, values[i]);
}

static void decode4(void *dst, kbit_dtype dtype, int64_t dst_stride, const cpu_weight4 *weight,
                    const cpu_region *region) {
    WITH_DTYPE(dtype, decode_region(decode_group, dst, DTYPE, dst_stride, weight, region));
}

void TIERED(cpu_fill_codec4)(cpu_kernels *kernels) {
    kernels->codec.quantize4 = quantize4;
    kernels->codec.decode4 = decode4;
}
