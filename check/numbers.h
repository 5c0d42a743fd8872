/* Element types and random numbers, written apart from the library's own conversions. */
#ifndef KBIT_CHECK_NUMBERS_H
#define KBIT_CHECK_NUMBERS_H

#include "kbit/base.h"

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))
#define FOR_EACH_DTYPE(name) for (kbit_dtype name = KBIT_F32; (name) <= KBIT_BF16; (name)++)

/* The relative error of one rounding to f32. */
#define F32_ROUNDOFF 0x1p-24

typedef enum {
    ELEMENT_F32 = KBIT_F32,
    ELEMENT_F16 = KBIT_F16,
    ELEMENT_BF16 = KBIT_BF16,
    ELEMENT_U8,
    ELEMENT_I8,
    ELEMENT_I32,
    ELEMENT_I64,
} element_type;

size_t element_size(element_type type);
double element_load(element_type type, const void *address);

/* Floats round to nearest even; integers must fit. */
void element_store(element_type type, void *address, double value);
double element_round(element_type type, double value);

/* The distance between neighbouring values of a float type around `value`. */
double element_spacing(element_type type, double value);

/* From the bit fields, so that the library's tables are checked too. */
float e2m1_value(int code);
float e4m3_value(int code);

static inline int64_t blocks_of(int64_t count, int64_t block_size) {
    return count / block_size + (count % block_size != 0);
}

static inline int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

typedef struct {
    uint64_t state;
} random_stream;

uint64_t random_bits(random_stream *random);
int64_t random_below(random_stream *random, int64_t limit);
double random_between(random_stream *random, double low, double high);

/* Bell-shaped, with mean 0 and variance 1, and always below 3.5 in magnitude. */
double random_normal(random_stream *random);

#endif
