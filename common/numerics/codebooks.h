/* The standard codebooks. */
#ifndef KBIT_COMMON_CODEBOOKS_H
#define KBIT_COMMON_CODEBOOKS_H

#include "kbit/blockwise.h"

enum {
    STANDARD_CODEBOOKS = KBIT_CODEBOOK_INT8, /* the last id */
    CODEBOOK4_SIZE = 16,
    CODEBOOK8_SIZE = 256,
};

typedef struct {
    const float *values;
    int size;
    uint32_t abi_minor; /* the version that added it */
} standard_codebook;

/* By kbit_codebook_id. The first is empty. */
extern const standard_codebook standard_codebooks[STANDARD_CODEBOOKS + 1];

extern const float nf4_values[CODEBOOK4_SIZE];
extern const float fp4_values[CODEBOOK4_SIZE];
extern const float dynamic_signed_values[CODEBOOK8_SIZE];
extern const float dynamic_unsigned_values[CODEBOOK8_SIZE];

#endif
