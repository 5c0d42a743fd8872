/* What the codecs share. */
#ifndef KBIT_CPU_VECTOR_CODEC_H
#define KBIT_CPU_VECTOR_CODEC_H

#include CPU_VECTOR_HEADER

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

#endif
