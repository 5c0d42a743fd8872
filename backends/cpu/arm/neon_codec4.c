/* The 4-bit codec, with the same bits as the portable tier. */
#include "backends/cpu/arm/arm.h"
#include "backends/cpu/vector/codec.h"
#include "backends/cpu/vector/decode4.h"

enum {
    MAGNITUDES = CODES4 / 2,
    PATH_BITS = 4,
    PATH_SHIFT = 2,    /* which makes a path the offset of a float */
    BATCH_BLOCKS = 16, /* whose scales are found before any is coded, to hide their latency */
    PREFETCH_BYTES = 4096,
};

/* A bisection, in which comparison l sets bit l of a path. So one bit insertion extends the path,
 * and the path is the index of the next threshold. */
typedef struct {
    float thresholds[PATH_BITS][CODES4 / 2];
    uint8_t codes[CODES4]; /* by path */
} code4_search;

/* The thresholds of a magnitude are mirrored, so that one search serves both kinds. -v exceeds t
 * unless v exceeds the float below -t. */
static void mirror(const encoder4 *encoder, float thresholds[CODES4 - 1], uint8_t codes[CODES4]) {
    for (int rank = 0; rank < MAGNITUDES; rank++) {
        const float below = rank ? encoder->thresholds[rank - 1] : 0.0F;
        thresholds[MAGNITUDES - 1 + rank] = below;
        thresholds[MAGNITUDES - 1 - rank] = f32_from_bits(f32_bits(-below) + 1);
        codes[MAGNITUDES + rank] = encoder->codes_by_rank >> 4 * rank & 0xfU;
        codes[MAGNITUDES - 1 - rank] = codes[MAGNITUDES + rank] | CODE4_SIGN;
    }
}

static code4_search search_for(const encoder4 *encoder) {
    static const uint8_t rank_by_path[CODES4] = {0, 8, 4, 12, 2, 10, 6, 14,
                                                 1, 9, 5, 13, 3, 11, 7, 15};
    float thresholds[CODES4 - 1];
    uint8_t signed_codes[CODES4];
    if (encoder->has_sign_bit)
        mirror(encoder, thresholds, signed_codes);
    else
        memcpy(thresholds, encoder->thresholds, sizeof thresholds);
    code4_search search = {0};
    for (int level = 0; level < PATH_BITS; level++)
        for (int path = 0; path < 1 << level; path++)
            search.thresholds[level][path] =
                thresholds[rank_by_path[path] + (CODES4 / 2 >> level) - 1];
    for (int path = 0; path < CODES4; path++)
        search.codes[path] =
            encoder->has_sign_bit ? signed_codes[rank_by_path[path]] : rank_by_path[path];
    return search;
}

/* code4_search in registers. */
typedef struct {
    vf root;
    uint8x16_t middle[2];
    uint8x16x2_t last;
    uint8x16_t codes;
} search_vectors;

CPU_INLINE search_vectors load_search(const code4_search *search) {
    return (search_vectors){
        vdupq_n_f32(search->thresholds[0][0]),
        {(uint8x16_t)vld1q_f32(search->thresholds[1]),
         (uint8x16_t)vld1q_f32(search->thresholds[2])},
        vld1q_u8_x2((const uint8_t *)search->thresholds[3]),
        vld1q_u8(search->codes),
    };
}

CPU_INLINE uint8x16_t extend_path(uint8x16_t path, int level, vf values, vf thresholds) {
    return vbslq_u8(vdupq_n_u8(1U << (PATH_SHIFT + level)), (uint8x16_t)(values > thresholds),
                    path);
}

CPU_INLINE vu path_of(const search_vectors *search, vf values) {
    const uint8x16_t bytes_of_a_word = (uint8x16_t)v_splat(0x03020100U);
    uint8x16_t path = extend_path(bytes_of_a_word, 0, values, search->root);
    path = extend_path(path, 1, values, (vf)vqtbl1q_u8(search->middle[0], path));
    path = extend_path(path, 2, values, (vf)vqtbl1q_u8(search->middle[1], path));
    return (vu)extend_path(path, 3, values, (vf)vqtbl2q_u8(search->last, path));
}

CPU_INLINE void encode_group(uint8_t *codes, const void *src, kbit_dtype dtype,
                             const search_vectors *search, float factor) {
    uint8x16_t found[2];
    UNROLLED_FOR (int64_t half = 0; half < 2; half++) {
        vu paths[GROUP_VECTORS / 2];
        UNROLLED_FOR (int64_t i = 0; i < GROUP_VECTORS / 2; i++)
            paths[i] =
                path_of(search, v_load(src, dtype, half * CODE_GROUP / 2 + i * LANES) * factor);
        found[half] = vqtbl1q_u8(search->codes, pack_bytes(paths) >> PATH_SHIFT);
    }
    vst1q_u8(codes, vsliq_n_u8(vuzp2q_u8(found[0], found[1]), vuzp1q_u8(found[0], found[1]), 4));
}

/* Returns whether every block was usual: finite, and not so tiny as to need a boost. */
CPU_INLINE bool quantize_batch(uint8_t *codes, float *absmax, const void *src, kbit_dtype dtype,
                               int64_t blocks, int64_t size, const code4_search *stored) {
    float factors[BATCH_BLOCKS];
    for (int64_t i = 0; i < blocks; i++) {
        absmax[i] =
            absmax_from_bits(largest_magnitude(input_at(src, dtype, i * size), dtype, size));
        const block_scaling scaling = block_scaling_for(absmax[i], 1.0F);
        if (!f32_is_finite(absmax[i]) || (scaling.boost != 1.0F && absmax[i] != 0.0F))
            return false;
        factors[i] = scaling.factor;
    }
    const search_vectors search = load_search(stored);
    for (int64_t i = 0; i < blocks; i++) {
        const float factor = factors[i];
        for (int64_t at = 0; at < size; at += CODE_GROUP) {
            for (int64_t line = 0; line < CODE_GROUP * dtype_bytes(dtype); line += CACHE_LINE)
                prefetch_at(src, PREFETCH_BYTES + line);
            encode_group(codes, src, dtype, &search, factor);
            codes += CODE_GROUP / 2;
            src = input_at(src, dtype, CODE_GROUP);
        }
    }
    return true;
}

static void quantize4(uint8_t *codes, float *absmax, const void *src, kbit_dtype dtype,
                      int64_t count, int64_t block_size, const encoder4 *encoder) {
    const code4_search search = search_for(encoder);
    for (int64_t at = 0, span = 0; at < count; at += span) {
        const int64_t blocks = min64(BATCH_BLOCKS, (count - at) / block_size);
        const void *values = input_at(src, dtype, at);
        float *scales = absmax + at / block_size;
        bool done = false;
        span = blocks ? blocks * block_size : count - at;
        if (blocks)
            WITH_DTYPE(dtype, done = quantize_batch(codes + at / 2, scales, values, DTYPE, blocks,
                                                    block_size, &search));
        if (!done)
            portable_quantize4(codes + at / 2, scales, values, dtype, span, block_size, encoder);
    }
}

/* For a 16-bit type the codebook is scaled and rounded, which is fewer values than the group. */
CPU_INLINE void decode_group(void *dst, kbit_dtype dtype, const code4_table *table,
                             const uint8_t *codes, code_group group) {
    if (has_byte_codes(group.kind)) {
        vf values[GROUP_VECTORS];
        decode_byte_group(values, codes, group);
        UNROLLED_FOR (int64_t i = 0; i < GROUP_VECTORS; i++)
            v_store(dst, dtype, i * LANES, values[i]);
        return;
    }
    if (dtype != KBIT_F32) {
        const half_planes tables[2] = {rounded_table(table, dtype, group, 0),
                                       rounded_table(table, dtype, group, 1)};
        decode_group_to_halves(dst, tables, codes, group.kind);
        return;
    }
    const uint8x16x2_t ordered = load_codes_in_order(codes, group.kind);
    UNROLLED_FOR (int64_t half = 0; half < 2; half++) {
        vf values[GROUP_VECTORS / 2];
        look_up_floats(values, table, ordered.val[half]);
        UNROLLED_FOR (int64_t i = 0; i < GROUP_VECTORS / 2; i++)
            v_store(dst, KBIT_F32, half * CODE_GROUP / 2 + i * LANES,
                    v_weights(values[i], group, half));
    }
}

static void decode4(void *dst, kbit_dtype dtype, int64_t dst_stride, const cpu_weight4 *weight,
                    const cpu_region *region) {
    WITH_DTYPE(dtype, decode_region(decode_group, dst, DTYPE, dst_stride, weight, region));
}

void cpu_fill_neon_codec4(cpu_kernels *kernels) {
    kernels->codec.quantize4 = quantize4;
    kernels->codec.decode4 = decode4;
}
