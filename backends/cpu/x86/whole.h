/* Whole-number arithmetic at either vector width, with VNNI in a part that is built for it. */
#ifndef KBIT_CPU_X86_WHOLE_H
#define KBIT_CPU_X86_WHOLE_H

#include "backends/cpu/vector/multiply.h"

#if defined(__AVX512VNNI__) && LANES == 16
#define VNNI(name) _mm512_##name##_epi32
#elif defined(__AVXVNNI__) && LANES == 8
#define VNNI(name) _mm256_##name##_avx_epi32
#endif

CPU_INLINE vu v_magnitude(vf values) {
    return (vu)values & F32_MAGNITUDE;
}

CPU_INLINE vu v_nearest(vf values) {
    return (vu)X86(cvtps_epi32)(values);
}

/* As product_of_i16. */
CPU_INLINE vu v_add_dot_pairs(vu sums, vu a, vu b) {
#ifdef VNNI
    return (vu)VNNI(dpwssd)((vx)sums, (vx)a, (vx)b);
#else
    return product_of_i16(sums, a, b);
#endif
}

/* The largest magnitude in each lane. */
CPU_INLINE vu v_largest_of(const vf parts[CODES_PER_LANE]) {
    vu largest = {0};
    UNROLLED_FOR (int i = 0; i < CODES_PER_LANE; i++)
        largest = v_max_words(largest, v_magnitude(parts[i]));
    return largest;
}

#endif
