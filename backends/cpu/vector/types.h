/* The files of this folder are written once for any vector width. An instruction set's header
 * defines LANES, includes this, and adds the v_* operations that C has no operator for; the build
 * names that header in CPU_VECTOR_HEADER. */
#ifndef KBIT_CPU_VECTOR_TYPES_H
#define KBIT_CPU_VECTOR_TYPES_H

#include "backends/cpu/kernels/kernels.h"

enum {
    VECTOR_BYTES = 4 * LANES,
    GROUP_VECTORS = CODE_GROUP / LANES,
    CODES_PER_LANE = 8,
    STEP = CODES_PER_LANE * LANES, /* codes in one vector */
};

typedef float vf __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vi __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vu __attribute__((vector_size(VECTOR_BYTES)));

/* A loop that is unrolled whole, so that the arrays it indexes can be registers. */
#ifdef __SANITIZE_ADDRESS__
#define UNROLLED_FOR for
#else
#define UNROLLED_FOR _Pragma("GCC unroll 16") for
#endif

CPU_INLINE vu v_load_words(const void *src) {
    vu words;
    memcpy(&words, src, sizeof words);
    return words;
}

CPU_INLINE void v_store_words(void *dst, vu words) {
    memcpy(dst, &words, sizeof words);
}

CPU_INLINE vu v_splat(uint32_t word) {
    return (vu){0} + word;
}

CPU_INLINE vu v_lane_numbers(void) {
    static const uint32_t numbers[MAX_LANES] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                8, 9, 10, 11, 12, 13, 14, 15};
    return v_load_words(numbers);
}

CPU_INLINE vu v_choose(vi mask, vu if_set, vu if_clear) {
    return (if_set & (vu)mask) | (if_clear & ~(vu)mask);
}

/* f32_to_bf16, in the low half of each word. */
CPU_INLINE vu v_round_to_bf16(vf values) {
    const vu bits = (vu)values;
    const vi is_nan = (vi)(bits & F32_MAGNITUDE) > (int32_t)F32_INFINITY;
    return v_choose(is_nan, bits | 0x400000U, bits + 0x7fffU + (bits >> 16 & 1U)) >> 16;
}

#endif
