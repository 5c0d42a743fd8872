#include "check/numbers.h"

#include <math.h>
#include <string.h>

typedef struct {
    int fraction_bits;
    int min_exponent;
} float_format;

enum { SIGN16 = 0x8000, F64_BIAS = 1023, F64_FRACTION_BITS = 52 };

static const float_format formats[] = {
    [ELEMENT_F32] = {23, -126}, [ELEMENT_F16] = {10, -14}, [ELEMENT_BF16] = {7, -126}};

static double power_of_two(int exponent) {
    const uint64_t bits = (uint64_t)(exponent + F64_BIAS) << F64_FRACTION_BITS;
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static int exponent_in(float_format format, double value) {
    const double magnitude = fabs(value);
    uint64_t bits;
    memcpy(&bits, &magnitude, sizeof bits);
    const int exponent = (int)(bits >> F64_FRACTION_BITS) - F64_BIAS;
    return exponent < format.min_exponent ? format.min_exponent : exponent;
}

static int infinity16(float_format format) {
    return (SIGN16 - 1) >> format.fraction_bits << format.fraction_bits;
}

static uint16_t encode16(float_format format, double value) {
    const int sign = signbit(value) ? SIGN16 : 0;
    const int exponent = exponent_in(format, value);
    if (isnan(value))
        return SIGN16 - 1;
    if (exponent > 1 - format.min_exponent)
        return (uint16_t)(sign | infinity16(format));
    const double steps = rint(fabs(value) * power_of_two(format.fraction_bits - exponent));
    return (uint16_t)(sign |
                      (((exponent - format.min_exponent) << format.fraction_bits) + (int)steps));
}

static double decode16(float_format format, uint16_t bits) {
    const int magnitude = bits & (SIGN16 - 1);
    const double sign = 1 - 2 * (bits >= SIGN16);
    if (magnitude >= infinity16(format))
        return magnitude == infinity16(format) ? sign * INFINITY : NAN;
    const int field = magnitude >> format.fraction_bits;
    const int binade = field ? field - 1 : 0;
    const int steps = magnitude - (binade << format.fraction_bits);
    return sign * steps * power_of_two(binade + format.min_exponent - format.fraction_bits);
}

size_t element_size(element_type type) {
    static const size_t sizes[] = {
        [ELEMENT_F32] = 4, [ELEMENT_F16] = 2, [ELEMENT_BF16] = 2, [ELEMENT_U8] = 1,
        [ELEMENT_I8] = 1,  [ELEMENT_I32] = 4, [ELEMENT_I64] = 8};
    return sizes[type];
}

double element_load(element_type type, const void *address) {
    switch (type) {
    case ELEMENT_F32:
        return *(const float *)address;
    case ELEMENT_U8:
        return *(const uint8_t *)address;
    case ELEMENT_I8:
        return *(const int8_t *)address;
    case ELEMENT_I32:
        return *(const int32_t *)address;
    case ELEMENT_I64:
        return (double)*(const int64_t *)address;
    default:
        return decode16(formats[type], *(const uint16_t *)address);
    }
}

void element_store(element_type type, void *address, double value) {
    switch (type) {
    case ELEMENT_F32:
        *(float *)address = (float)value;
        break;
    case ELEMENT_U8:
        *(uint8_t *)address = (uint8_t)value;
        break;
    case ELEMENT_I8:
        *(int8_t *)address = (int8_t)value;
        break;
    case ELEMENT_I32:
        *(int32_t *)address = (int32_t)value;
        break;
    case ELEMENT_I64:
        *(int64_t *)address = (int64_t)value;
        break;
    default:
        *(uint16_t *)address = encode16(formats[type], value);
    }
}

double element_round(element_type type, double value) {
    if (type == ELEMENT_F16 || type == ELEMENT_BF16)
        return decode16(formats[type], encode16(formats[type], value));
    /* Adding zero drops the sign of a zero, which integers lack. */
    return type == ELEMENT_F32 ? (float)value : value + 0.0;
}

double element_spacing(element_type type, double value) {
    return power_of_two(exponent_in(formats[type], value) - formats[type].fraction_bits);
}

static float small_float(int code, int exponent_bits, int fraction_bits) {
    const int one = 1 << fraction_bits;
    const int sign = one << exponent_bits;
    const int field = code % sign / one;
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const double magnitude =
        (code % one + (field ? one : 0)) * power_of_two((field ? field : 1) - bias - fraction_bits);
    return (float)(code & sign ? -magnitude : magnitude);
}

float e2m1_value(int code) {
    return small_float(code, 2, 1);
}

float e4m3_value(int code) {
    return (code & INT8_MAX) == INT8_MAX ? NAN : small_float(code, 4, 3);
}

/* SplitMix64. */
uint64_t random_bits(random_stream *random) {
    uint64_t bits = random->state += 0x9e3779b97f4a7c15U;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
    return bits ^ bits >> 31;
}

int64_t random_below(random_stream *random, int64_t limit) {
    return (int64_t)((random_bits(random) >> 32) * (uint64_t)limit >> 32);
}

double random_between(random_stream *random, double low, double high) {
    return low + (high - low) * (double)(int64_t)(random_bits(random) >> 11) * 0x1p-53;
}

/* The sum of four uniform 16-bit numbers. */
double random_normal(random_stream *random) {
    const uint64_t bits = random_bits(random);
    int sum = 0;
    for (int shift = 0; shift < 64; shift += 16)
        sum += (uint16_t)(bits >> shift);
    return (sum - 2.0 * UINT16_MAX) * (sqrt(3.0) / UINT16_MAX);
}
