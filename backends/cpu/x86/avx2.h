/* Vector operations for AVX2 with FMA and F16C.
 *
 * A permutation across a whole vector reaches only 8 floats, and is slow on Zen. So 4-bit codes
 * are looked up with byte shuffles, one for each byte of the result, which are then interleaved. */
#ifndef KBIT_CPU_X86_AVX2_H
#define KBIT_CPU_X86_AVX2_H

#include <immintrin.h>

#define LANES 8
#include "backends/cpu/vector/types.h"

enum { TILE_ROWS = 6, DOT4_MAX_ROWS = 12 };

/* For the files of this folder that are built at both widths. */
#define X86(intrinsic) _mm256_##intrinsic
typedef __m256i vx;

CPU_INLINE vx v_repeat_128(__m128i bits) {
    return _mm256_broadcastsi128_si256(bits);
}

CPU_INLINE vx v_from_256(__m256i bits) {
    return bits;
}

CPU_INLINE vf v_load(const void *src, kbit_dtype dtype, int64_t index) {
    if (dtype == KBIT_F32)
        return (vf)v_load_words((const float *)src + index);
    const __m128i halves = _mm_loadu_si128(input_at(src, dtype, index));
    if (dtype == KBIT_F16)
        return _mm256_cvtph_ps(halves);
    return (vf)((vu)_mm256_cvtepu16_epi32(halves) << 16);
}

CPU_INLINE __m128i pack_halves(vu words) {
    return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)words),
                            _mm256_extracti128_si256((__m256i)words, 1));
}

CPU_INLINE void v_store(void *dst, kbit_dtype dtype, int64_t index, vf values) {
    if (dtype == KBIT_F32)
        v_store_words((float *)dst + index, (vu)values);
    else if (dtype == KBIT_F16)
        _mm_storeu_si128(output_at(dst, dtype, index),
                         _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    else
        _mm_storeu_si128(output_at(dst, dtype, index), pack_halves(v_round_to_bf16(values)));
}

CPU_INLINE __m256i pack_group(const vu words[GROUP_VECTORS]) {
    const __m256i bytes =
        _mm256_packus_epi16(_mm256_packus_epi32((__m256i)words[0], (__m256i)words[1]),
                            _mm256_packus_epi32((__m256i)words[2], (__m256i)words[3]));
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

CPU_INLINE void v_store_codes8(uint8_t *dst, const vu codes[GROUP_VECTORS]) {
    v_store_words(dst, (vu)pack_group(codes));
}

CPU_INLINE void v_store_codes4(uint8_t *dst, const vu codes[GROUP_VECTORS]) {
    const __m256i pairs = _mm256_maddubs_epi16(pack_group(codes), _mm256_set1_epi16(0x0110));
    _mm_storeu_si128((void *)dst, _mm_packus_epi16(_mm256_castsi256_si128(pairs),
                                                   _mm256_extracti128_si256(pairs, 1)));
}

CPU_INLINE vf v_fma(vf a, vf b, vf c) {
    return _mm256_fmadd_ps(a, b, c);
}

CPU_INLINE vi v_max(vi a, vi b) {
    return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

CPU_INLINE vu v_max_words(vu a, vu b) {
    return (vu)_mm256_max_epu32((__m256i)a, (__m256i)b);
}

CPU_INLINE vu v_min_words(vu a, vu b) {
    return (vu)_mm256_min_epu32((__m256i)a, (__m256i)b);
}

CPU_INLINE uint32_t v_largest_word(vu words) {
    words = v_max_words(words, (vu)_mm256_permute2x128_si256((__m256i)words, (__m256i)words, 1));
    words = v_max_words(words, (vu)_mm256_shuffle_epi32((__m256i)words, 0x4e));
    return v_max_words(words, (vu)_mm256_shuffle_epi32((__m256i)words, 0xb1))[0];
}

CPU_INLINE float v_sum(vf values) {
    __m128 sums = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    sums += _mm_movehl_ps(sums, sums);
    return sums[0] + sums[1];
}

CPU_INLINE vf v_permute(vf table, vu indices) {
    return _mm256_permutevar8x32_ps(table, (__m256i)indices);
}

/* For indices below 4, into a table that repeats every 4 lanes. */
CPU_INLINE vf v_permute4(vf table, vu indices) {
    return _mm256_permutevar_ps(table, (__m256i)indices);
}

CPU_INLINE __m128i gather_half(const float *table, const uint32_t indices[LANES / 2]) {
    const int32_t *words = (const int32_t *)table;
    __m128i found = _mm_cvtsi32_si128(words[indices[0]]);
    found = _mm_insert_epi32(found, words[indices[1]], 1);
    found = _mm_insert_epi32(found, words[indices[2]], 2);
    return _mm_insert_epi32(found, words[indices[3]], 3);
}

/* The gather instruction is slow on Zen, and on Intel with recent microcode. */
CPU_INLINE vf v_gather(const float *table, const uint32_t indices[LANES]) {
    return (vf)_mm256_set_m128i(gather_half(table, indices + LANES / 2),
                                gather_half(table, indices));
}

CPU_INLINE vf v_look_up8(const float *values, const uint8_t *codes) {
    uint32_t indices[LANES];
    UNROLLED_FOR (int i = 0; i < LANES; i++)
        indices[i] = codes[i];
    return v_gather(values, indices);
}

CPU_INLINE vf v_gather8(const float *values, const uint8_t *codes) {
    return v_look_up8(values, codes);
}

CPU_INLINE vu v_load_bytes(const uint8_t *codes) {
    return (vu)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)codes));
}

CPU_INLINE void v_widen_f16(vf values[2], vh halves) {
    values[0] = _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)halves));
    values[1] = _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)halves, 1));
}

/* int8 values as pairs of int16, and the sum of the products of two such pairs. */
CPU_INLINE vu v_load_pairs(const int8_t *src) {
    return (vu)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)src));
}

CPU_INLINE vu v_dot_pairs(vu a, vu b) {
    return (vu)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

CPU_INLINE void v_transpose(vf rows[LANES]) {
    vf pairs[LANES];
    vf quads[LANES];
    UNROLLED_FOR (int i = 0; i < LANES; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLLED_FOR (int i = 0; i < LANES; i += 2) {
        const int from = (i & 4) + (i >> 1 & 1);
        quads[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
        quads[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
    }
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

/* Byte b of each of the 16 values, in both halves of planes[b]. */
typedef struct {
    __m256i planes[4];
    bool has_no_low_bytes;
} code4_table;

CPU_INLINE code4_table v_table_of_words(vu low, vu high) {
    code4_table table = {0};
    UNROLLED_FOR (int plane = 0; plane < 4; plane++) {
        const vu bytes[2] = {low >> 8 * plane & 0xffU, high >> 8 * plane & 0xffU};
        table.planes[plane] = pack_group((vu[]){bytes[0], bytes[1], bytes[0], bytes[1]});
    }
    return table;
}

CPU_INLINE code4_table v_table(const float *values) {
    return v_table_of_words(v_load_words(values), v_load_words(values + LANES));
}

/* Bytes 4j to 4j + 3 of each half of `codes` give that half of values[j]. */
CPU_INLINE void look_up_bytes(vu values[4], const code4_table *table, __m256i codes) {
    __m256i halves[2][2];
    UNROLLED_FOR (int64_t i = 0; i < 2; i++) {
        const __m256i low = _mm256_shuffle_epi8(table->planes[2 * i], codes);
        const __m256i high = _mm256_shuffle_epi8(table->planes[2 * i + 1], codes);
        halves[0][i] = _mm256_unpacklo_epi8(low, high);
        halves[1][i] = _mm256_unpackhi_epi8(low, high);
    }
    UNROLLED_FOR (int64_t i = 0; i < 2; i++) {
        values[2 * i] = (vu)_mm256_unpacklo_epi16(halves[i][0], halves[i][1]);
        values[2 * i + 1] = (vu)_mm256_unpackhi_epi16(halves[i][0], halves[i][1]);
    }
}

/* CODE_GROUP values in their stored order. */
CPU_INLINE void v_decode_group(vf values[GROUP_VECTORS], const code4_table *table,
                               const uint8_t *codes, code_group group) {
    const __m256i spread = _mm256_setr_epi16(-256, -255, -252, -251, -248, -247, -244, -243, -254,
                                             -253, -250, -249, -246, -245, -242, -241);
    const __m256i bytes = _mm256_shuffle_epi8(
        _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)codes)), spread);
    /* Each 16 bits hold a byte; the product copies its low nibble to the top. */
    const __m256i nibbles =
        group.kind == GROUP_HIGH_FIRST
            ? _mm256_srli_epi16(_mm256_mullo_epi16(bytes, _mm256_set1_epi16(0x1001)), 4)
            : _mm256_and_si256(bytes | _mm256_slli_epi16(bytes, 4), _mm256_set1_epi8(0xf));
    vu words[GROUP_VECTORS];
    look_up_bytes(words, table, nibbles);
    UNROLLED_FOR (int i = 0; i < GROUP_VECTORS; i++)
        values[i] = v_weights((vf)words[i], group, i / 2);
}

/* Fewer than STEP codes, in whole groups, and then zeros. */
CPU_INLINE vu v_load_groups(const uint8_t *codes, int64_t count) {
    (void)count;
    return (vu)_mm256_zextsi128_si256(_mm_loadu_si128((const void *)codes));
}

/* Or else gcc loads the words again for each use. */
CPU_INLINE vu v_in_register(vu words) {
    __asm__("" : "+x"(words));
    return words;
}

CPU_INLINE vu v_reorder_groups(vu codes, const uint8_t order[CODE_GROUP / 2]) {
    return (vu)_mm256_shuffle_epi8((__m256i)codes,
                                   v_repeat_128(_mm_loadu_si128((const void *)order)));
}

CPU_INLINE __m256i step_nibbles(vu codes, int half) {
    return (__m256i)((half ? codes : codes >> 4) & 0x0f0f0f0fU);
}

/* Half of a step of codes. A lane holds values of the group that the same lane of `codes` does. */
CPU_INLINE void v_decode_step(vu values[4], const code4_table *table, vu codes, int half) {
    look_up_bytes(values, table, step_nibbles(codes, half));
}

/* Which of the step's values that puts into a lane of its vector number `part`. */
CPU_INLINE int v_step_order(int part, int lane) {
    return 2 * (16 * (lane / 4) + 4 * (part % 4) + lane % 4) + part / 4;
}

/* Its cpu_dot4_kernel.order_for_halves. */
CPU_INLINE const uint8_t *v_step_halves(void) {
    static const uint8_t order[] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return order;
}

/* The same for a codebook of 16-bit values, which decode to pairs. */
CPU_INLINE code4_table v_table_of_halves(const uint32_t values[CODES4]) {
    return v_table_of_words(v_load_words(values), v_load_words(values + LANES));
}

CPU_INLINE code4_table v_table_of_high_bytes(const uint32_t values[CODES4]) {
    code4_table table = v_table_of_halves(values);
    table.has_no_low_bytes = true;
    return table;
}

CPU_INLINE void look_up_pairs(vu pairs[2], const code4_table *table, __m256i nibbles) {
    const __m256i low = table->has_no_low_bytes ? _mm256_setzero_si256()
                                                : _mm256_shuffle_epi8(table->planes[0], nibbles);
    const __m256i high = _mm256_shuffle_epi8(table->planes[1], nibbles);
    pairs[0] = (vu)_mm256_unpacklo_epi8(low, high);
    pairs[1] = (vu)_mm256_unpackhi_epi8(low, high);
}

CPU_INLINE void v_decode_pairs(vu pairs[2], const code4_table *table, vu codes, int half) {
    look_up_pairs(pairs, table, step_nibbles(codes, half));
}

/* Parts 0 to 3 are the first values of the pairs, and the others the second. */
CPU_INLINE int v_pair_order(int part, int lane) {
    return 2 * (16 * (lane / 4) + 8 * (part % 2) + 2 * (lane % 4) + part / 4) + part / 2 % 2;
}

CPU_INLINE const uint8_t *v_pair_halves(void) {
    static const uint8_t order[] = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
    return order;
}

#endif
