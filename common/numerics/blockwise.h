/* How a block's values are scaled before they are coded, and the arithmetic of nested scales. */
#ifndef KBIT_COMMON_BLOCKWISE_H
#define KBIT_COMMON_BLOCKWISE_H

#include "common/numerics/scalar.h"

#define NESTED_NONFINITE_CODE 255U
#define INT8_RANGE 127.0F
#define INT8_INVERSE_RANGE (1.0F / 127.0F)
#define INT8_INVERSE_RANGE_SQUARED (1.0F / (127.0F * 127.0F))

/* The stored absmax, from the largest f32_magnitude_bits of a block. */
KB_FN float absmax_from_bits(uint32_t largest) {
    return f32_from_bits(largest < F32_INFINITY ? largest : F32_NAN);
}

/* A value is coded as (x * boost) * factor. The boost is a power of two, so it changes no result:
 * it only keeps range / absmax finite for a tiny absmax. A block whose absmax is NaN gets the code
 * of zero throughout, which callers must see to, since NaN * 0 is NaN. */
typedef struct {
    float boost;
    float factor;
} block_scaling;

/* `range` is 1 for codebooks and 127 for int8. */
KB_FN block_scaling block_scaling_for(float absmax, float range) {
    block_scaling scaling;
    scaling.boost = absmax < 0x1p-100F ? 0x1p64F : 1.0F;
    scaling.factor = absmax > 0.0F ? range / (absmax * scaling.boost) : 0.0F;
    return scaling;
}

KB_FN float block_normalize(block_scaling scaling, float value) {
    return (value * scaling.boost) * scaling.factor;
}

KB_FN float nested_scale(float code_value, float nested_absmax, float offset) {
    return code_value * nested_absmax + offset;
}

/* The exact sum of finite absmax values, for the nested offset. Being integers, partial sums merge
 * in any order to the same result, on devices without f64 too. Limb i counts units of
 * 2^(24 i - 149), and has room for 2^40 values. */
#define ABSMAX_LIMBS 12
#define ABSMAX_LIMB_BITS 24
#define ABSMAX_LIMB_MASK 0xffffffU

typedef struct {
    uint64_t limb[ABSMAX_LIMBS];
    uint64_t finite; /* how many values were added */
} absmax_sum;

/* A finite absmax is `low` units of limb `limb` and `high` units of the next. */
typedef struct {
    uint32_t limb, low, high;
} absmax_term;

KB_FN absmax_term absmax_term_of(float absmax) {
    const uint32_t exponent = f32_bits(absmax) >> 23;
    const uint32_t mantissa = (f32_bits(absmax) & 0x7fffffU) | (exponent ? 0x800000U : 0U);
    const uint32_t position = exponent ? exponent - 1 : 0;
    const uint32_t shift = position % ABSMAX_LIMB_BITS;
    absmax_term term;
    term.limb = position / ABSMAX_LIMB_BITS;
    term.low = mantissa << shift & ABSMAX_LIMB_MASK;
    term.high = mantissa >> (ABSMAX_LIMB_BITS - shift);
    return term;
}

KB_FN void absmax_sum_add(absmax_sum *sum, float absmax) {
    if (!f32_is_finite(absmax))
        return;
    const absmax_term term = absmax_term_of(absmax);
    sum->limb[term.limb] += term.low;
    sum->limb[term.limb + 1] += term.high;
    sum->finite++;
}

/* The mean, correctly rounded; 0 for no values. It uses `sum` as scratch. */
KB_FN float absmax_sum_take_mean(absmax_sum *sum) {
    const uint64_t count = sum->finite;
    if (count == 0)
        return 0.0F;
    for (int i = 0; i + 1 < ABSMAX_LIMBS; i++) {
        sum->limb[i + 1] += sum->limb[i] >> ABSMAX_LIMB_BITS;
        sum->limb[i] &= ABSMAX_LIMB_MASK;
    }
    /* Long division. `head` takes digits until it holds more bits than an f32. */
    uint64_t remainder = 0;
    uint64_t head = 0;
    uint32_t dropped = 0;
    bool inexact = false;
    for (int i = ABSMAX_LIMBS - 1; i >= 0; i--) {
        if (head >> ABSMAX_LIMB_BITS) {
            inexact = inexact || sum->limb[i] != 0;
            dropped += ABSMAX_LIMB_BITS;
        } else if (remainder || head || sum->limb[i]) {
            const uint64_t dividend = (remainder << ABSMAX_LIMB_BITS) + sum->limb[i];
            const uint64_t digit = dividend / count;
            head = (head << ABSMAX_LIMB_BITS) + digit;
            remainder = dividend - digit * count;
        }
    }
    bool halfway = remainder * 2 >= count;
    inexact = inexact || (remainder != 0 && remainder * 2 != count);
    for (; head >> 24; head >>= 1, dropped++) {
        inexact = inexact || halfway;
        halfway = (head & 1U) != 0;
    }
    const uint32_t round_up = halfway && (inexact || (head & 1U)) ? 1U : 0U;
    return f32_from_bits((dropped << 23) + (uint32_t)head + round_up);
}

#endif
