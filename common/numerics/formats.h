/* The weight formats. In each, value = (codebook[code] - zero) * scale, where zero is usually 0.
 * They differ in the traits below. Only the table in formats.c names a format. Kernels see its
 * traits. */
#ifndef KBIT_COMMON_FORMATS_H
#define KBIT_COMMON_FORMATS_H

#include "common/numerics/scalar.h"

/* How a weight's layout departs from the plainest: the first value in the high nibble, and scales
 * that are f32, or nested with one offset. A tuned kernel lists the traits that it takes, so it
 * declines a new one until it is taught it. */
#define TRAIT_LOW_NIBBLE_FIRST 1U
#define TRAIT_BYTE_SCALES 2U    /* a scale is its byte's entry in a table, with no second level */
#define TRAIT_NESTED_OFFSETS 4U /* each nested block has an offset of its own */
/* Column c of row r is in block r * row_blocks + c / block_size. A weight with row blocks lacks
 * this trait if they are also blocks of the flattened tensor, of a size that NF4 could have. */
#define TRAIT_ROW_BLOCKS 8U
#define TRAIT_HALF_SCALES 16U /* scales are f16 or bf16 */
#define TRAIT_ZERO_POINTS 32U /* each block has a byte, which is INT4_ZERO more than its zero */
#define TRAIT_FACTORS 64U     /* a byte scale is multiplied by the factor of its row or tensor */
#define TRAIT_INT8_CODES 128U /* a code is a byte, 128 more than its value */
#define TRAIT_FP8_CODES 256U  /* a code is a byte, in E4M3 */
#define TRAITS_OF_BYTE_CODES (TRAIT_INT8_CODES | TRAIT_FP8_CODES)

#define INT4_ZERO 8

#define CODES4 16
#define CODE4_SIGN 8U

/* How a value in [-1, 1] becomes a 4-bit code. Its rank is the number of rising thresholds that it
 * exceeds. Without a sign bit, that is the code. With one, the rank of the magnitude picks a nibble
 * of codes_by_rank, from the lowest, and a negative value adds CODE4_SIGN. */
typedef struct {
    uint32_t has_sign_bit;
    uint32_t codes_by_rank;
    uint32_t zero_code;
    uint32_t threshold_count; /* 7 with a sign bit, or else 15 */
    float thresholds[CODES4 - 1];
} encoder4;

#ifndef KB_DEVICE_CODE
#include "kbit/blockwise.h"

typedef struct {
    kbit_type4 type;
    const char *name;   /* as in its KBIT_ constant */
    uint32_t abi_minor; /* the version that added it */
    uint32_t traits;    /* that its weights can have; weight_traits drops those that one lacks */
    kbit_codebook_id codebook;
    kbit_codebook_id scale_codebook;       /* for scales that are stored as bytes */
    int64_t smallest_block, largest_block; /* and the powers of two between them; or 0 for any */
    const encoder4 *encoder;               /* NULL if kbit only reads the format */
} weight_format;

/* Ends with a NULL name. */
extern const weight_format weight_formats[];

/* NULL for an unknown type. */
const weight_format *format_of(kbit_type4 type);

/* The traits of a weight that the core has checked. */
uint32_t weight_traits(const kbit_weight4 *weight);
#endif

#endif
