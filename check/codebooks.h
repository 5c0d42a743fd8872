/* The codebooks that cases use, and the reference arithmetic of blockwise codes. */
#ifndef KBIT_CHECK_CODEBOOKS_H
#define KBIT_CHECK_CODEBOOKS_H

#include "kbit/blockwise.h"

enum { BOOK4_SIZE = 16, BOOK8_SIZE = 256 };

typedef enum {
    BOOK_NF4,
    BOOK_FP4,
    BOOK_SHUFFLED4, /* 16 values in no order */
    BOOK_SIGNED,    /* from here to BOOK_REPEATS they are sorted, so they can encode */
    BOOK_UNSIGNED,
    BOOK_LINEAR,  /* has no zero */
    BOOK_DENSE,   /* has neighbours a few units in the last place apart */
    BOOK_REPEATS, /* has runs of equal values, zero among them */
    BOOK_SHUFFLED8,
    BOOK_COUNT,
} book_id;

enum { SORTED_BOOKS = BOOK_SHUFFLED8 - BOOK_SIGNED };

typedef struct {
    kbit_codebook_id standard; /* 0 for a custom one */
    int size;
    float values[BOOK8_SIZE];
} book;

/* Not thread-safe until it has been called once. */
const book *book_get(book_id id);
const char *book_name(book_id id);

/* A value in [-1, 1] on which the code changes. `choice` is any non-negative number. */
float book_boundary(book_id id, int choice);

/* The code of a normalized value. */
int book_encode(book_id id, float value);

/* NaN if a value is not finite. */
float block_absmax(const float *values, int64_t count);

/* value * (range / absmax) as the formats compute it; 0 if absmax is 0 or NaN. */
float normalized(float value, float absmax, float range);

/* Writes one code a byte, and one absmax a block. */
void encode_blocks(book_id id, const float *values, int64_t count, int64_t block_size,
                   uint8_t *codes, float *absmax);

#endif
