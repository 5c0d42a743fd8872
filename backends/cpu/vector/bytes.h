/* Decodes 8-bit codes by arithmetic, which is cheaper than looking them up. */
#ifndef KBIT_CPU_VECTOR_BYTES_H
#define KBIT_CPU_VECTOR_BYTES_H

#include CPU_VECTOR_HEADER

/* The bits of an E4M3 code are moved into an f16, whose exponent has a larger bias. So the values
 * count in this unit, and a NaN becomes a number. */
#define E4M3_UNIT 256.0F
#define E4M3_IN_F16 0xbf80

CPU_INLINE vh e4m3_as_f16(const uint8_t *codes) {
    return (vh)v_load_pairs((const int8_t *)codes) << 7 & E4M3_IN_F16;
}

/* A group in its stored order, with FP8 in E4M3_UNIT. */
CPU_INLINE void load_byte_group(vf values[GROUP_VECTORS], group_kind kind, const uint8_t *codes) {
    UNROLLED_FOR (int64_t i = 0; i < GROUP_VECTORS; i++) {
        if (kind == GROUP_INT8)
            values[i] = v_real(v_load_bytes(codes + i * LANES) - INT8_OFFSET);
        else if (i % 2 == 0)
            v_widen_f16(values + i, e4m3_as_f16(codes + i * LANES));
    }
}

CPU_INLINE void decode_byte_group(vf values[GROUP_VECTORS], const uint8_t *codes,
                                  code_group group) {
    load_byte_group(values, group.kind, codes);
    UNROLLED_FOR (int64_t i = 0; i < GROUP_VECTORS; i++)
        values[i] = values[i] * (group.kind == GROUP_FP8 ? E4M3_UNIT : 1.0F) * group.scales[0];
}

#endif
