/* bias_correction for GPUs without f64: the same f64 operations with the same roundings, done on
 * the numbers' bits. Every number here is from 0 to 2^53. */
#ifndef KBIT_COMMON_INTEGER_F64_H
#define KBIT_COMMON_INTEGER_F64_H

#include "common/numerics/scalar.h"

#define F64_FRACTION_BITS 52
#define F64_BIAS 1023
#define F64_HIDDEN_BIT ((uint64_t)1 << F64_FRACTION_BITS)
#define F64_ONE ((uint64_t)F64_BIAS << F64_FRACTION_BITS)
#define F64_MAGNITUDE (~(uint64_t)0 >> 1)
#define F64_SPARE_BITS 10                              /* below the significand, before rounding */
#define F64_NEGLIGIBLE (F64_ONE - 54 * F64_HIDDEN_BIT) /* 1 - x is 1 below 2^-54 */

KB_FN int f64_exponent(uint64_t bits) {
    return (int)(bits >> F64_FRACTION_BITS) - F64_BIAS;
}

KB_FN uint64_t f64_significand(uint64_t bits) {
    return (bits & (F64_HIDDEN_BIT - 1)) | F64_HIDDEN_BIT;
}

KB_FN uint64_t shift_to_nearest_even(uint64_t value, int bits) {
    return (value + ((uint64_t)1 << (bits - 1)) - 1 + (value >> bits & 1U)) >> bits;
}

/* Rounds value * 2^(exponent - 62), where 0 < value < 2^63. `inexact` says that bits were lost
 * below the value, which must then be at least 2^61. */
KB_FN uint64_t f64_round(uint64_t value, bool inexact, int exponent) {
    for (; !(value >> (F64_FRACTION_BITS + F64_SPARE_BITS)); exponent--)
        value <<= 1;
    /* The hidden bit adds one to the exponent, and a carry out of it another. */
    return ((uint64_t)(exponent + F64_BIAS - 1) << F64_FRACTION_BITS) +
           shift_to_nearest_even(value | (inexact ? 1U : 0U), F64_SPARE_BITS);
}

/* For factors up to 1. A negligible factor gives 0. */
KB_FN uint64_t f64_multiply(uint64_t a, uint64_t b) {
    if (a < F64_NEGLIGIBLE || b < F64_NEGLIGIBLE)
        return 0;
    const uint64_t x = f64_significand(a);
    const uint64_t y = f64_significand(b);
    const uint64_t low = (x & 0xffffffffU) * (y & 0xffffffffU);
    const uint64_t middle =
        (x >> 32) * (y & 0xffffffffU) + (x & 0xffffffffU) * (y >> 32) + (low >> 32);
    /* The top 63 of the product's 106 bits. */
    const uint64_t top = ((x >> 32) * (y >> 32) << 21) + (middle >> 11);
    return f64_round(top, (middle & 0x7ffU) || (uint32_t)low,
                     f64_exponent(a) + f64_exponent(b) + 1);
}

/* 1 - x, for x below 1. */
KB_FN uint64_t f64_complement(uint64_t x) {
    if (x < F64_NEGLIGIBLE)
        return F64_ONE;
    const uint64_t wide = f64_significand(x) << F64_SPARE_BITS;
    const uint64_t aligned = wide >> -f64_exponent(x);
    const bool inexact = aligned << -f64_exponent(x) != wide;
    return f64_round((F64_HIDDEN_BIT << F64_SPARE_BITS) - aligned - (inexact ? 1U : 0U), inexact,
                     0);
}

KB_FN uint64_t f64_reciprocal(uint64_t x) {
    const uint64_t divisor = f64_significand(x);
    uint64_t remainder = F64_HIDDEN_BIT;
    uint64_t quotient = 0;
    for (int i = 0; i <= F64_FRACTION_BITS + F64_SPARE_BITS; i++) {
        const bool fits = remainder >= divisor;
        quotient = quotient << 1 | (fits ? 1U : 0U);
        remainder = (remainder - (fits ? divisor : 0)) << 1;
    }
    return f64_round(quotient, remainder != 0, -f64_exponent(x));
}

KB_FN float f64_to_f32(uint64_t x) {
    const uint64_t rebiased = x - ((uint64_t)(F64_BIAS - 127) << F64_FRACTION_BITS);
    return f32_from_bits((uint32_t)shift_to_nearest_even(rebiased, F64_FRACTION_BITS - 23));
}

KB_FN float bias_correction_of_bits(uint64_t beta, int64_t step) {
    uint64_t power = F64_ONE;
    for (beta &= F64_MAGNITUDE; step > 0; step >>= 1) {
        if (step & 1)
            power = f64_multiply(power, beta);
        beta = f64_multiply(beta, beta);
    }
    return f64_to_f32(f64_reciprocal(f64_complement(power)));
}

#endif
