/* Rounds the operands of a 4-bit product to int8 for tiles, and multiplies them as int16. */
#include "backends/cpu/x86/rounded.h"

#include "backends/cpu/x86/x86.h"

enum { GROUP_SPANS = ROUNDED_GROUP / CODE_GROUP, STEP_SPANS = STEP / CODE_GROUP };

_Static_assert(GROUP_SPANS == 8, "the scales of a group fill 256 bits");

#define WITH_WORD(word, call)                                                                      \
    switch (word) {                                                                                \
        WORD_CASE(WORD_I16, call)                                                                  \
        WORD_CASE(WORD_I8, call)                                                                   \
        WORD_CASE(WORD_OFFSET_I8, call)                                                            \
    default:                                                                                       \
        __builtin_unreachable();                                                                   \
    }
#define WORD_CASE(word, call)                                                                      \
    case word: {                                                                                   \
        const cpu_word WORD = word;                                                                \
        call;                                                                                      \
        break;                                                                                     \
    }

/* `at` counts values. */
CPU_INLINE void store_bytes(uint32_t *row, cpu_word word, int64_t at, vu bytes) {
    uint32_t *out = row + at / values_per_word(word);
    if (word != WORD_I16) {
        v_store_words(out, bytes);
        return;
    }
    v_store_words(out, (vu)X86(srai_epi16)(X86(slli_epi16)((vx)bytes, 8), 8));
    v_store_words(out + LANES, (vu)X86(srai_epi16)((vx)bytes, 8));
}

CPU_INLINE void round_group_of_values(uint32_t *row, cpu_word word, const float *x, int64_t group,
                                      int64_t count) {
    vu largest = {0};
    for (int64_t at = 0; at < count; at += LANES)
        largest = v_max_words(largest, v_magnitude(v_load(x, KBIT_F32, at)));
    const float top = v_usable_top(v_splat(v_largest_word(largest)))[0];
    const float factor = INT8_MAX / top;
    vu totals = {0};
    for (int64_t at = 0; at < count; at += STEP) {
        int32_t whole[STEP];
        int8_t bytes[2][VECTOR_BYTES];
        UNROLLED_FOR (int64_t i = 0; i < STEP; i += LANES) {
            const vu nearest =
                at + i < count ? v_nearest(v_load(x, KBIT_F32, at + i) * factor) : v_splat(0);
            v_store_words(whole + i, nearest);
            totals += nearest;
        }
        for (int64_t i = 0; i < VECTOR_BYTES; i++) {
            bytes[0][i] = (int8_t)whole[2 * i];
            bytes[1][i] = (int8_t)whole[2 * i + 1];
        }
        UNROLLED_FOR (int64_t odd = 0; odd < 2; odd++)
            store_bytes(row, word, group * ROUNDED_GROUP + at + odd * VECTOR_BYTES,
                        v_load_words(bytes[odd]));
    }
    uint32_t total = 0;
    for (int lane = 0; lane < LANES; lane++)
        total += totals[lane];
    row[PANEL_WORDS + NOTE_SCALES + group] = f32_bits(top / INT8_MAX);
    row[PANEL_WORDS + NOTE_EXCESS + group] = INT8_OFFSET * total;
}

static void round_values(uint32_t *row, cpu_word word, const float *x, int64_t count) {
    for (int64_t at = 0; at < count; at += ROUNDED_GROUP)
        WITH_WORD(word, round_group_of_values(row, WORD, x + at, at / ROUNDED_GROUP,
                                              min64(ROUNDED_GROUP, count - at)))
}

/* The ratio of each span's scale to the largest of its group, in both halves of a word. */
CPU_INLINE __m256i span_ratios(const float *scales, int scale_shift, int64_t count, float *top) {
    const __m256i starts = _mm256_slli_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), 5);
    const __m256 spans = _mm256_and_ps(
        _mm256_permutevar8x32_ps(_mm256_loadu_ps(scales),
                                 _mm256_srlv_epi32(starts, _mm256_set1_epi32(scale_shift))),
        (__m256)_mm256_cmpgt_epi32(_mm256_set1_epi32((int)count), starts));
    __m256i largest = _mm256_max_epu32((__m256i)spans & _mm256_set1_epi32(F32_MAGNITUDE),
                                       (__m256i)_mm256_set1_ps(SMALLEST_TOP));
    largest = _mm256_max_epu32(largest, _mm256_permute2x128_si256(largest, largest, 1));
    largest = _mm256_max_epu32(largest, _mm256_shuffle_epi32(largest, 0x4e));
    largest = _mm256_max_epu32(largest, _mm256_shuffle_epi32(largest, 0xb1));
    *top = ((__m256)largest)[0];
    const __m256i ratios = _mm256_cvtps_epi32(spans / (__m256)largest * (float)FULL_RATIO);
    return _mm256_blend_epi16(ratios, _mm256_slli_epi32(ratios, 16), 0xaa);
}

CPU_INLINE void round_group_of_codes(uint32_t *out, cpu_word word, const whole_codebook *book,
                                     const uint8_t *codes, __m256i ratios, int64_t count,
                                     int64_t ahead, int64_t swapped) {
    UNROLLED_FOR (int64_t at = 0; at < ROUNDED_GROUP; at += STEP) {
        if (at >= count)
            return;
        const vu own_span = v_lane_numbers() / (LANES / STEP_SPANS) + (uint32_t)(at / CODE_GROUP);
        vu tables = byte_tables(book, (vx)v_permute((vf)v_from_256(ratios), own_span));
        if (word == WORD_OFFSET_I8)
            tables ^= BYTE_OFFSETS;
        const vu step = count - at < STEP ? v_load_groups(codes + at / 2, count - at)
                                          : v_load_words(codes + at / 2);
        prefetch_at(codes + at / 2, ahead);
        UNROLLED_FOR (int odd = 0; odd < 2; odd++)
            store_bytes(out, word, at + (odd ^ swapped) * VECTOR_BYTES,
                        v_look_up_nibbles(tables, step, odd));
    }
}

CPU_INLINE void round_rows_of_codes(uint32_t *panel, cpu_word word, const cpu_weight4 *weight,
                                    const cpu_region region, const cpu_scale_rows scales) {
    const whole_codebook book = whole_codebook_of(weight->values);
    const bool swapped = weight->traits & TRAIT_LOW_NIBBLE_FIRST;
    for (int64_t row = 0; row < region.rows; row++, panel += PANEL_STRIDE) {
        const uint8_t *codes = weight->codes + ((region.first + row * region.stride) >> 1);
        const int64_t ahead = (region.ahead + row * (region.ahead_stride - region.stride)) >> 1;
        for (int64_t group = 0, at = 0; at < region.columns; group++, at += ROUNDED_GROUP) {
            const int64_t count = region.columns - at;
            float top;
            const __m256i ratios =
                span_ratios(scales.values + row * scales.stride + (at >> scales.shift),
                            scales.shift, count, &top);
            panel[PANEL_WORDS + NOTE_SCALES + group] = f32_bits(top * book.unit);
            uint32_t *out = panel + group * (ROUNDED_GROUP / values_per_word(word));
            if (count >= ROUNDED_GROUP)
                round_group_of_codes(out, word, &book, codes, ratios, ROUNDED_GROUP, ahead,
                                     swapped);
            else
                round_group_of_codes(out, word, &book, codes, ratios, count, ahead, swapped);
            codes += min64(count, ROUNDED_GROUP) / 2;
        }
    }
}

static void round_codes(uint32_t *panel, cpu_word word, const cpu_weight4 *weight,
                        const cpu_region *region, const cpu_scale_rows *scales) {
    WITH_WORD(word, round_rows_of_codes(panel, WORD, weight, *region, *scales))
}

static void multiply(const cpu_tile *tile) {
    multiply_rounded_tile(tile, WORD_I16, product_of_i16);
}

void TIERED(cpu_fill_rounded)(cpu_kernels *kernels) {
    kernels->product.rounded.round_values = round_values;
    kernels->product.rounded.round_codes = round_codes;
    kernels->product.rounded.tile =
        rounded_tile_kernel(CPU_TIER_NAME "-int8-tiles", WORD_I16, multiply);
}
