/* Vector operations for NEON.
 *
 * `tbl` looks up 16 bytes in a table of 16. So a 4-bit codebook is held as planes, one for each
 * byte of its values, and what is found in them is interleaved. */
#ifndef KBIT_CPU_ARM_NEON_H
#define KBIT_CPU_ARM_NEON_H

#include <arm_neon.h>

#define LANES 4
#include "backends/cpu/vector/types.h"

CPU_INLINE vf v_load(const void *src, kbit_dtype dtype, int64_t index) {
    if (dtype == KBIT_F32)
        return (vf)v_load_words((const float *)src + index);
    const uint16x4_t halves = vld1_u16(input_at(src, dtype, index));
    if (dtype == KBIT_F16)
        return vcvt_f32_f16(vreinterpret_f16_u16(halves));
    return (vf)vshll_n_u16(halves, 16);
}

CPU_INLINE uint16x4_t round_to_halves(kbit_dtype dtype, vf values) {
    if (dtype == KBIT_F16)
        return vreinterpret_u16_f16(vcvt_f16_f32(values));
    return vmovn_u32(v_round_to_bf16(values));
}

CPU_INLINE void v_store(void *dst, kbit_dtype dtype, int64_t index, vf values) {
    if (dtype == KBIT_F32)
        v_store_words((float *)dst + index, (vu)values);
    else
        vst1_u16(output_at(dst, dtype, index), round_to_halves(dtype, values));
}

/* The lowest byte of each word. */
CPU_INLINE uint8x16_t pack_bytes(const vu words[4]) {
    return vuzp1q_u8((uint8x16_t)vuzp1q_u16((uint16x8_t)words[0], (uint16x8_t)words[1]),
                     (uint8x16_t)vuzp1q_u16((uint16x8_t)words[2], (uint16x8_t)words[3]));
}

CPU_INLINE void v_store_codes8(uint8_t *dst, const vu codes[GROUP_VECTORS]) {
    vst1q_u8(dst, pack_bytes(codes));
    vst1q_u8(dst + VECTOR_BYTES, pack_bytes(codes + GROUP_VECTORS / 2));
}

CPU_INLINE vf v_fma(vf a, vf b, vf c) {
    return vfmaq_f32(c, a, b);
}

CPU_INLINE float v_sum(vf values) {
    return vaddvq_f32(values);
}

CPU_INLINE vi v_max(vi a, vi b) {
    return vmaxq_s32(a, b);
}

CPU_INLINE vu v_max_words(vu a, vu b) {
    return vmaxq_u32(a, b);
}

CPU_INLINE vu v_min_words(vu a, vu b) {
    return vminq_u32(a, b);
}

CPU_INLINE uint32_t v_largest_word(vu words) {
    return vmaxvq_u32(words);
}

CPU_INLINE vf v_gather(const float *table, const uint32_t indices[LANES]) {
    return (vf){table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

CPU_INLINE vf v_look_up8(const float *values, const uint8_t *codes) {
    return (vf){values[codes[0]], values[codes[1]], values[codes[2]], values[codes[3]]};
}

CPU_INLINE vu v_load_bytes(const uint8_t *codes) {
    uint32_t word;
    memcpy(&word, codes, sizeof word);
    return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(word))));
}

/* int8 values as pairs of int16. */
CPU_INLINE vu v_load_pairs(const int8_t *src) {
    return (vu)vmovl_s8(vld1_s8(src));
}

CPU_INLINE void v_widen_f16(vf values[2], vh halves) {
    values[0] = vcvt_f32_f16(vget_low_f16(vreinterpretq_f16_u16(halves)));
    values[1] = vcvt_high_f32_f16(vreinterpretq_f16_u16(halves));
}

/* One byte, then the next, of 16 values of 16 bits. */
typedef struct {
    uint8x16_t low, high;
} half_planes;

CPU_INLINE half_planes planes_of_halves(uint16x8_t first, uint16x8_t second) {
    return (half_planes){vuzp1q_u8((uint8x16_t)first, (uint8x16_t)second),
                         vuzp2q_u8((uint8x16_t)first, (uint8x16_t)second)};
}

typedef struct {
    vf values[CODES4 / LANES];
    half_planes lower, upper; /* of the halves of those */
} code4_table;

CPU_INLINE code4_table v_table(const float *values) {
    code4_table table;
    uint16x8_t halves[CODES4 / LANES];
    UNROLLED_FOR (int64_t i = 0; i < CODES4 / LANES; i++) {
        table.values[i] = v_load(values, KBIT_F32, i * LANES);
        halves[i] = (uint16x8_t)table.values[i];
    }
    table.lower =
        planes_of_halves(vuzp1q_u16(halves[0], halves[1]), vuzp1q_u16(halves[2], halves[3]));
    table.upper =
        planes_of_halves(vuzp2q_u16(halves[0], halves[1]), vuzp2q_u16(halves[2], halves[3]));
    return table;
}

/* The weights of half a group for each code, rounded to a 16-bit type. */
CPU_INLINE half_planes rounded_table(const code4_table *table, kbit_dtype dtype, code_group group,
                                     int64_t half) {
    uint16x4_t halves[CODES4 / LANES];
    UNROLLED_FOR (int i = 0; i < CODES4 / LANES; i++)
        halves[i] = round_to_halves(dtype, v_weights(table->values[i], group, half));
    return planes_of_halves(vcombine_u16(halves[0], halves[1]), vcombine_u16(halves[2], halves[3]));
}

/* These two keep the order of the 16 codes. */
CPU_INLINE void look_up_halves(uint16x8_t values[2], half_planes table, uint8x16_t codes) {
    const uint8x16_t low = vqtbl1q_u8(table.low, codes);
    const uint8x16_t high = vqtbl1q_u8(table.high, codes);
    values[0] = (uint16x8_t)vzip1q_u8(low, high);
    values[1] = (uint16x8_t)vzip2q_u8(low, high);
}

CPU_INLINE void look_up_floats(vf values[4], const code4_table *table, uint8x16_t codes) {
    uint16x8_t lower[2];
    uint16x8_t upper[2];
    look_up_halves(lower, table->lower, codes);
    look_up_halves(upper, table->upper, codes);
    UNROLLED_FOR (int64_t i = 0; i < 2; i++) {
        values[2 * i] = (vf)vzip1q_u16(lower[i], upper[i]);
        values[2 * i + 1] = (vf)vzip2q_u16(lower[i], upper[i]);
    }
}

/* The codes of a group, a byte each: those at even places, then those at odd ones. */
CPU_INLINE uint8x16x2_t load_nibbles(const uint8_t *codes) {
    const uint8x16_t bytes = vld1q_u8(codes);
    return (uint8x16x2_t){{bytes >> 4, bytes & 0xf}};
}

CPU_INLINE uint8x16x2_t load_codes_in_order(const uint8_t *codes, group_kind kind) {
    const uint8x16x2_t nibbles = load_nibbles(codes);
    const bool high_first = kind == GROUP_HIGH_FIRST;
    return vzipq_u8(nibbles.val[!high_first], nibbles.val[high_first]);
}

/* There is a table for each half of the group. */
CPU_INLINE void decode_group_to_halves(uint16_t *dst, const half_planes tables[2],
                                       const uint8_t *codes, group_kind kind) {
    const uint8x16x2_t ordered = load_codes_in_order(codes, kind);
    UNROLLED_FOR (int half = 0; half < 2; half++, dst += CODE_GROUP / 2) {
        uint16x8_t values[2];
        look_up_halves(values, tables[half], ordered.val[half]);
        vst1q_u16(dst, values[0]);
        vst1q_u16(dst + CODE_GROUP / 4, values[1]);
    }
}

#endif
