/* What the codecs share. */
#ifndef KBIT_CPU_VECTOR_CODEC_H
#define KBIT_CPU_VECTOR_CODEC_H

#include CPU_VECTOR_HEADER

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

CPU_INLINE void decode_nested_scales(vf (*look_up)(const float *values, const uint8_t *codes),
                                     float *scales, const cpu_weight4 *stored, int64_t first,
                                     int64_t count) {
    const float *values = stored->scale_values;
    const uint8_t *codes = stored->scale_codes + first;
    for (int64_t at = 0; at < count;) {
        const uint64_t nested = (uint64_t)(first + at) / KBIT_NESTED_BLOCK;
        const int64_t end = min64((int64_t)(nested + 1) * KBIT_NESTED_BLOCK - first, count);
        const float absmax = nested_term(stored->factors, first + at);
        const float offset = nested_term(stored->offsets, first + at);
        for (; at + LANES <= end; at += LANES)
            v_store(scales, KBIT_F32, at, look_up(values, codes + at) * absmax + offset);
        for (; at < end; at++)
            scales[at] = nested_scale(values[codes[at]], absmax, offset);
    }
}

#endif
