/* A step of a dot product in 16-bit fixed point. */
#ifndef KBIT_CPU_X86_FIXED_H
#define KBIT_CPU_X86_FIXED_H

#include "backends/cpu/x86/whole.h"

enum { PAIRS = CODES_PER_LANE / 2 };

typedef struct {
    vu pairs[PAIRS];
    vf scales;
} fixed_step;

CPU_INLINE vf add_products(vf sums, const whole_step *weights, vf scales, const fixed_step *x) {
    vu whole = v_dot_pairs(weights->parts[0], x->pairs[0]);
    UNROLLED_FOR (int i = 1; i < PAIRS; i++)
        whole = v_add_dot_pairs(whole, weights->parts[i], x->pairs[i]);
    return v_fma(v_real(whole), x->scales * scales, sums);
}

#endif
