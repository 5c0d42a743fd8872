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

/* How a group of codes is stored and scaled. All 4-bit kinds but the first have the low nibble
 * first. */
typedef enum {
    GROUP_HIGH_FIRST,
    GROUP_LOW_FIRST,
    GROUP_WITH_ZERO,
    GROUP_IN_HALVES, /* each with its own scale */
    GROUP_INT8,
    GROUP_FP8,
} group_kind;

typedef struct {
    group_kind kind;
    float scales[2]; /* for each half */
    float zero;
} code_group;

CPU_INLINE bool has_byte_codes(group_kind kind) {
    return kind == GROUP_INT8 || kind == GROUP_FP8;
}

typedef float vf __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vi __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vu __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vh __attribute__((vector_size(VECTOR_BYTES)));

/* A loop that is unrolled whole, so that the arrays it indexes can be registers. */
#ifdef __SANITIZE_ADDRESS__
#define UNROLLED_FOR for
#else
#define UNROLLED_FOR _Pragma("GCC unroll 16") for
#endif

/* Runs `call` with a constant ROWS. */
#define WITH_DOT_ROWS(rows, call)                                                                  \
    switch (rows) {                                                                                \
        DOT_ROWS_CASE(1, call)                                                                     \
        DOT_ROWS_CASE(2, call)                                                                     \
        DOT_ROWS_CASE(3, call)                                                                     \
        DOT_ROWS_CASE(DOT_ROWS, call)                                                              \
    }
#define DOT_ROWS_CASE(rows, call)                                                                  \
    case rows: {                                                                                   \
        const int ROWS = rows;                                                                     \
        call;                                                                                      \
        break;                                                                                     \
    }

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

CPU_INLINE vf v_real(vu whole) {
    return __builtin_convertvector((vi)whole, vf);
}

/* Entries of the codebook as the weights that they stand for in one half of a group. */
CPU_INLINE vf v_weights(vf entries, code_group group, int64_t half) {
    return (group.kind == GROUP_WITH_ZERO ? entries - group.zero : entries) * group.scales[half];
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
