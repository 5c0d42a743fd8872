/* Vector operations for AVX-512 F, BW, DQ and VL. One permutation looks up a vector of 4-bit codes,
 * and ignores the bits above them. */
#ifndef KBIT_CPU_X86_AVX512_H
#define KBIT_CPU_X86_AVX512_H

#include <immintrin.h>

#define LANES 16
#include "backends/cpu/vector/types.h"

enum { TILE_ROWS = 12, DOT4_MAX_ROWS = 12 };

/* For the files of this folder that are built at both widths. */
#define X86(intrinsic) _mm512_##intrinsic
typedef __m512i vx;

CPU_INLINE vx v_repeat_128(__m128i bits) {
    return _mm512_broadcast_i32x4(bits);
}

CPU_INLINE vx v_from_256(__m256i bits) {
    return _mm512_zextsi256_si512(bits);
}

CPU_INLINE vf v_load(const void *src, kbit_dtype dtype, int64_t index) {
    if (dtype == KBIT_F32)
        return (vf)v_load_words((const float *)src + index);
    const __m256i halves = _mm256_loadu_si256(input_at(src, dtype, index));
    if (dtype == KBIT_F16)
        return _mm512_cvtph_ps(halves);
    return (vf)((vu)_mm512_cvtepu16_epi32(halves) << 16);
}

CPU_INLINE void v_store(void *dst, kbit_dtype dtype, int64_t index, vf values) {
    if (dtype == KBIT_F32)
        v_store_words((float *)dst + index, (vu)values);
    else
        _mm256_storeu_si256(output_at(dst, dtype, index),
                            dtype == KBIT_F16
                                ? _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)
                                : _mm512_cvtepi32_epi16((__m512i)v_round_to_bf16(values)));
}

CPU_INLINE void v_store_codes8(uint8_t *dst, const vu codes[GROUP_VECTORS]) {
    UNROLLED_FOR (int64_t i = 0; i < GROUP_VECTORS; i++)
        _mm_storeu_si128((void *)(dst + i * LANES), _mm512_cvtepi32_epi8((__m512i)codes[i]));
}

CPU_INLINE void v_store_codes4(uint8_t *dst, const vu codes[GROUP_VECTORS]) {
    const vu even = 2 * v_lane_numbers();
    const vu first = (vu)_mm512_permutex2var_ps((vf)codes[0], (__m512i)even, (vf)codes[1]);
    const vu second = (vu)_mm512_permutex2var_ps((vf)codes[0], (__m512i)(even + 1), (vf)codes[1]);
    _mm_storeu_si128((void *)dst, _mm512_cvtepi32_epi8((__m512i)(first << 4 | second)));
}

CPU_INLINE vf v_fma(vf a, vf b, vf c) {
    return _mm512_fmadd_ps(a, b, c);
}

CPU_INLINE vi v_max(vi a, vi b) {
    return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

CPU_INLINE vu v_max_words(vu a, vu b) {
    return (vu)_mm512_max_epu32((__m512i)a, (__m512i)b);
}

CPU_INLINE vu v_min_words(vu a, vu b) {
    return (vu)_mm512_min_epu32((__m512i)a, (__m512i)b);
}

CPU_INLINE uint32_t v_largest_word(vu words) {
    return _mm512_reduce_max_epu32((__m512i)words);
}

CPU_INLINE float v_sum(vf values) {
    return _mm512_reduce_add_ps(values);
}

CPU_INLINE vf v_permute(vf table, vu indices) {
    return _mm512_permutexvar_ps((__m512i)indices, table);
}

CPU_INLINE vf v_permute4(vf table, vu indices) {
    return v_permute(table, indices);
}

CPU_INLINE vf gather_lanes(const float *table, __m512i indices) {
    /* If gcc sees that the mask is full it does not clear the result, and each gather then waits
     * for the last one into that register. */
    __mmask16 all = UINT16_MAX;
    __asm__("" : "+r"(all));
    return (vf)_mm512_mask_i32gather_epi32((__m512i)v_splat(0), all, indices, table, sizeof *table);
}

CPU_INLINE vf v_gather(const float *table, const uint32_t indices[LANES]) {
    return gather_lanes(table, (__m512i)v_load_words(indices));
}

CPU_INLINE vu v_load_bytes(const uint8_t *codes) {
    return (vu)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)codes));
}

CPU_INLINE void v_widen_f16(vf values[2], vh halves) {
    values[0] = _mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)halves));
    values[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)halves, 1));
}

CPU_INLINE vf v_gather8(const float *values, const uint8_t *codes) {
    return gather_lanes(values, (__m512i)v_load_bytes(codes));
}

/* Eight permutations and a tree of blends, since gathers are slow on Zen and older Intel cores. */
CPU_INLINE vf v_look_up8(const float *values, const uint8_t *codes) {
    enum { REACH = 2 * LANES, PARTS = CODE_TABLE_SIZE / REACH };
    const __m512i indices = (__m512i)v_load_bytes(codes);
    vf found[PARTS];
    UNROLLED_FOR (int64_t i = 0; i < PARTS; i++)
        found[i] = _mm512_permutex2var_ps(v_load(values, KBIT_F32, i * REACH), indices,
                                          v_load(values, KBIT_F32, i * REACH + LANES));
    UNROLLED_FOR (int span = 1; span < PARTS; span *= 2) {
        const __mmask16 upper = _mm512_test_epi32_mask(indices, _mm512_set1_epi32(span * REACH));
        UNROLLED_FOR (int i = 0; i < PARTS; i += 2 * span)
            found[i] = _mm512_mask_blend_ps(upper, found[i], found[i + span]);
    }
    return found[0];
}

CPU_INLINE vu v_load_pairs(const int8_t *src) {
    return (vu)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)src));
}

CPU_INLINE vu v_dot_pairs(vu a, vu b) {
    return (vu)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

/* Four rounds of dealing out the even and the odd words of neighbouring rows. */
CPU_INLINE void v_transpose(vf rows[LANES]) {
    const vu even = 2 * v_lane_numbers();
    UNROLLED_FOR (int round = 0; round < 4; round++) {
        vf dealt[LANES];
        UNROLLED_FOR (int64_t i = 0; i < LANES; i++) {
            const int64_t from = 2 * i % LANES;
            dealt[i] = _mm512_permutex2var_ps(
                rows[from], (__m512i)(i < LANES / 2 ? even : even + 1), rows[from + 1]);
        }
        UNROLLED_FOR (int i = 0; i < LANES; i++)
            rows[i] = dealt[i];
    }
}

typedef struct {
    vf values;
} code4_table;

CPU_INLINE code4_table v_table(const float *values) {
    return (code4_table){v_load(values, KBIT_F32, 0)};
}

CPU_INLINE __m512i broadcast_group(const uint8_t *codes) {
    return _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)codes));
}

CPU_INLINE void v_decode_group(vf values[GROUP_VECTORS], const code4_table *table,
                               const uint8_t *codes, code_group group) {
    const vu lanes = v_lane_numbers();
    const vu is_high = (group.kind == GROUP_HIGH_FIRST ? ~lanes : lanes) & 1U;
    const __m512i bytes = broadcast_group(codes);
    UNROLLED_FOR (uint32_t i = 0; i < GROUP_VECTORS; i++) {
        const vu own_byte = (vu)_mm512_shuffle_epi8(bytes, (__m512i)((lanes + i * LANES) >> 1));
        values[i] = v_permute(v_weights(table->values, group, i), own_byte >> is_high * 4);
    }
}

CPU_INLINE vu v_load_groups(const uint8_t *codes, int64_t count) {
    return (vu)_mm512_maskz_loadu_epi32((__mmask16)((1U << count / CODES_PER_LANE) - 1), codes);
}

/* Or else gcc loads the words again for each use. */
CPU_INLINE vu v_in_register(vu words) {
    __asm__("" : "+v"(words));
    return words;
}

CPU_INLINE vu v_reorder_groups(vu codes, const uint8_t order[CODE_GROUP / 2]) {
    return (vu)_mm512_shuffle_epi8((__m512i)codes, broadcast_group(order));
}

CPU_INLINE void v_decode_step(vu values[4], const code4_table *table, vu codes, int half) {
    UNROLLED_FOR (int i = 0; i < 4; i++)
        values[i] = (vu)v_permute(table->values, codes >> 4 * (4 * half + i));
}

CPU_INLINE int v_step_order(int part, int lane) {
    return CODES_PER_LANE * lane + (part ^ 1);
}

CPU_INLINE const uint8_t *v_step_halves(void) {
    return NULL;
}

/* The same for a codebook of 16-bit values, which decode to pairs. It is held twice, because
 * vpermw reads five bits of each index. */
CPU_INLINE code4_table v_table_of_halves(const uint32_t values[CODES4]) {
    return (code4_table){
        (vf)_mm512_broadcast_i64x4(_mm512_cvtepi32_epi16((__m512i)v_load_words(values)))};
}

CPU_INLINE void v_decode_pairs(vu pairs[2], const code4_table *table, vu codes, int half) {
    UNROLLED_FOR (int i = 0; i < 2; i++)
        pairs[i] = (vu)_mm512_permutexvar_epi16((__m512i)(codes >> 4 * (2 * half + i)),
                                                (__m512i)table->values);
}

/* Parts 0 to 3 are the first values of the pairs, and the others the second. */
CPU_INLINE int v_pair_order(int part, int lane) {
    return v_step_order(part, lane);
}

CPU_INLINE const uint8_t *v_pair_halves(void) {
    return NULL;
}

#endif
