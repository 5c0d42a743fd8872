/* kbit_convert. The f16 conversions give the bits of common/numerics/scalar.h, but work out every
 * case and select one with masks, so that the compiler can vectorise them. */
#include <inttypes.h>

#include "common/numerics/scalar.h"
#include "core/error.h"

enum { CHUNK_VALUES = 1024 };
#define F16_REBIAS ((127U - 15U) << 23)

static inline uint32_t select_bits(bool condition, uint32_t if_true, uint32_t if_false) {
    const uint32_t mask = 0U - (uint32_t)condition;
    return (if_true & mask) | (if_false & ~mask);
}

static inline float widen_f16(uint16_t half) {
    const int32_t magnitude = half & 0x7fff;
    const uint32_t shifted = (uint32_t)magnitude << 13;
    uint32_t bits = select_bits(magnitude >= 0x7c00, shifted | F32_INFINITY, shifted + F16_REBIAS);
    bits = select_bits(magnitude < 0x0400, f32_bits((float)magnitude * 0x1p-24F), bits);
    return f32_from_bits(bits | (uint32_t)(half & 0x8000U) << 16);
}

/* Every step is exact or truncates, so the caller's rounding mode changes nothing. */
static inline uint32_t round_to_subnormal(uint32_t magnitude) {
    const float steps = f32_from_bits(magnitude) * 0x1p24F;
    const int32_t whole = (int32_t)steps;
    const int32_t rest = (int32_t)f32_magnitude_bits(steps - (float)whole);
    return (uint32_t)(whole + (rest + (whole & 1) > (int32_t)f32_bits(0.5F)));
}

static inline uint16_t narrow_f16(float value) {
    const uint32_t magnitude = f32_magnitude_bits(value);
    const uint32_t rebiased = magnitude - F16_REBIAS;
    const bool is_small = (int32_t)magnitude < (int32_t)f32_bits(0x1p-14F);
    uint32_t bits = (rebiased + 0xfffU + (rebiased >> 13 & 1U)) >> 13;
    bits = select_bits(is_small, round_to_subnormal(select_bits(is_small, magnitude, 0)), bits);
    bits = select_bits((int32_t)magnitude >= (int32_t)f32_bits(0x1p16F), 0x7c00U, bits);
    bits = select_bits((int32_t)magnitude > (int32_t)F32_INFINITY, 0x7e00U, bits);
    return (uint16_t)(bits | (f32_bits(value) >> 16 & 0x8000U));
}

/* Values go through memcpy because the buffers may have any alignment. */
#define CONVERSION(name, from_type, to_type, convert)                                              \
    static void name(char *restrict dst, const char *restrict src, size_t count) {                 \
        for (size_t i = 0; i < count; i++) {                                                       \
            from_type from;                                                                        \
            memcpy(&from, src + i * sizeof from, sizeof from);                                     \
            const to_type to = convert(from);                                                      \
            memcpy(dst + i * sizeof to, &to, sizeof to);                                           \
        }                                                                                          \
    }
CONVERSION(from_f16, uint16_t, float, widen_f16)
CONVERSION(from_bf16, uint16_t, float, bf16_to_f32)
CONVERSION(to_f16, float, uint16_t, narrow_f16)
CONVERSION(to_bf16, float, uint16_t, f32_to_bf16)

typedef void conversion(char *restrict dst, const char *restrict src, size_t count);

static void convert_through_f32(char *dst, conversion *narrow, const char *src, conversion *widen,
                                size_t count) {
    char wide[CHUNK_VALUES * sizeof(float)];
    for (size_t done = 0; done < count; done += CHUNK_VALUES) {
        const size_t chunk = count - done < CHUNK_VALUES ? count - done : CHUNK_VALUES;
        widen(wide, src + done * sizeof(uint16_t), chunk);
        narrow(dst + done * sizeof(uint16_t), wide, chunk);
    }
}

kbit_status kbit_convert(void *dst, kbit_dtype dst_dtype, const void *src, kbit_dtype src_dtype,
                         int64_t count) {
    if (!kbit_dtype_size(dst_dtype) || !kbit_dtype_size(src_dtype))
        return REFUSE("kbit_convert: dst_dtype is %d and src_dtype is %d; use KBIT_F32, KBIT_F16 "
                      "or KBIT_BF16",
                      (int)dst_dtype, (int)src_dtype);
    if (count < 0 || count > PTRDIFF_MAX / (int64_t)sizeof(float))
        return REFUSE("kbit_convert: count is %" PRId64 "; give the number of values", count);
    if (count == 0)
        return KBIT_OK;
    REQUIRE(dst);
    REQUIRE(src);
    conversion *widen = src_dtype == KBIT_F16 ? from_f16 : from_bf16;
    conversion *narrow = dst_dtype == KBIT_F16 ? to_f16 : to_bf16;
    if (dst_dtype == src_dtype)
        memcpy(dst, src, (size_t)count * kbit_dtype_size(src_dtype));
    else if (dst_dtype == KBIT_F32)
        widen(dst, src, (size_t)count);
    else if (src_dtype == KBIT_F32)
        narrow(dst, src, (size_t)count);
    else
        convert_through_f32(dst, narrow, src, widen, (size_t)count);
    return KBIT_OK;
}
