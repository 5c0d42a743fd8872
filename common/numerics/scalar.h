/* Bit casts and 16-bit conversions. The headers of this folder hold the arithmetic that must give
 * the same bits on every backend, so they also compile as device code, where
 * backends/gpu/dialect.h supplies these definitions. Build them without contraction. */
#ifndef KBIT_COMMON_SCALAR_H
#define KBIT_COMMON_SCALAR_H

#define F32_SIGN 0x80000000U
#define F32_MAGNITUDE 0x7fffffffU
#define F32_INFINITY 0x7f800000U
#define F32_NAN 0x7fc00000U

#ifndef KB_DEVICE_CODE
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define KB_FN static inline

KB_FN uint32_t f32_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

KB_FN float f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

KB_FN float f32_sqrt(float value) {
    return sqrtf(value);
}

KB_FN float f16_to_f32(uint16_t half) {
    const uint32_t sign = (uint32_t)(half & 0x8000U) << 16;
    const uint32_t magnitude = half & 0x7fffU;
    if (magnitude >= 0x7c00U)
        return f32_from_bits(sign | F32_INFINITY | magnitude << 13);
    if (magnitude < 0x0400U)
        return f32_from_bits(sign | f32_bits((float)magnitude * 0x1p-24F));
    return f32_from_bits(sign | ((magnitude << 13) + ((127U - 15U) << 23)));
}

KB_FN uint16_t f32_to_f16(float value) {
    const uint32_t sign = f32_bits(value) >> 16 & 0x8000U;
    const uint32_t magnitude = f32_bits(value) & F32_MAGNITUDE;
    if (magnitude > F32_INFINITY)
        return (uint16_t)(sign | 0x7e00U);
    if (magnitude >= f32_bits(0x1p16F))
        return (uint16_t)(sign | 0x7c00U);
    /* Next to 0.5, f32 values are 2^-24 apart, like f16 subnormals: the addition rounds. */
    if (magnitude < f32_bits(0x1p-14F))
        return (uint16_t)(sign | (f32_bits(f32_from_bits(magnitude) + 0.5F) - f32_bits(0.5F)));
    const uint32_t rebiased = magnitude - ((127U - 15U) << 23);
    return (uint16_t)(sign | (rebiased + 0xfffU + (rebiased >> 13 & 1U)) >> 13);
}

KB_FN uint16_t f32_to_bf16(float value) {
    const uint32_t bits = f32_bits(value);
    if ((bits & F32_MAGNITUDE) > F32_INFINITY)
        return (uint16_t)(bits >> 16 | 0x40U);
    return (uint16_t)((bits + 0x7fffU + (bits >> 16 & 1U)) >> 16);
}
#endif

KB_FN float bf16_to_f32(uint16_t value) {
    return f32_from_bits((uint32_t)value << 16);
}

/* Ordered like |value|, with infinity and then NaN on top, so an integer maximum finds both. */
KB_FN uint32_t f32_magnitude_bits(float value) {
    return f32_bits(value) & F32_MAGNITUDE;
}

KB_FN bool f32_is_finite(float value) {
    return __builtin_fabsf(value) <= 0x1.fffffep127F;
}

#endif
