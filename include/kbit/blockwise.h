/* Blockwise 4-bit and 8-bit codes. Unless a type says otherwise, blocks run over the flattened
 * tensor, and the last may be short. Every backend writes the same bytes; docs/formats.md has the
 * arithmetic. */
#ifndef KBIT_BLOCKWISE_H
#define KBIT_BLOCKWISE_H

#include "kbit/context.h"

KBIT_BEGIN_DECLS

enum {
    KBIT_BLOCK4_MIN = 32, /* NF4 and FP4 take the powers of two in this range */
    KBIT_BLOCK4_MAX = 4096,
    KBIT_NESTED_BLOCK = 256, /* scales that share one nested absmax */
};

/* A table of 16 or 256 values and its search tables, on one device. Immutable, so safe to share. */
typedef struct kbit_codebook kbit_codebook;

typedef enum kbit_codebook_id {
    KBIT_CODEBOOK_NF4 = 1,
    KBIT_CODEBOOK_FP4 = 2,
    KBIT_CODEBOOK_DYNAMIC_SIGNED = 3,
    KBIT_CODEBOOK_DYNAMIC_UNSIGNED = 4,
    KBIT_CODEBOOK_E2M1 = 5, /* since 1.1: 0, 0.5, 1, 1.5, 2, 3, 4, 6, and then their negatives */
    KBIT_CODEBOOK_E8M0 = 6, /* since 1.1: 2^(code - 127), and NaN for 255 */
    KBIT_CODEBOOK_E4M3 = 7, /* since 1.2: FP8 without infinities, and NaN for 127 and 255 */
    KBIT_CODEBOOK_INT4 = 8, /* since 1.2: code - 8 */
    KBIT_CODEBOOK_INT8 = 9, /* since 1.2: code - 128 */
} kbit_codebook_id;

/* The values of a standard codebook, in host memory; NULL for an unknown id. `size` may be NULL. */
KBIT_API const float *kbit_codebook_values(kbit_codebook_id id, int *size);

/* The device's own copy of a standard codebook. Destroying it does nothing. */
KBIT_API kbit_status kbit_codebook_standard(kbit_device *device, kbit_codebook_id id,
                                            const kbit_codebook **codebook);

/* Copies 16 or 256 finite values from host memory. It allocates and synchronizes, so make a
 * codebook once. Any order decodes; kbit_quantize8 needs 256 values in rising order. */
KBIT_API kbit_status kbit_codebook_create(kbit_device *device, const float *values, int size,
                                          const kbit_codebook **codebook);
KBIT_API void kbit_codebook_destroy(const kbit_codebook *codebook);

typedef enum kbit_type4 {
    KBIT_NF4 = 1,
    KBIT_FP4 = 2,
    /* Since 1.1. E2M1 codes with the first value in the low nibble, in blocks of 32. The scales are
     * E8M0, in `scale_codes` alone. kbit reads this format and does not write it. */
    KBIT_MXFP4 = 3,
    /* Since 1.2, and also only read. These have row blocks: each row of `row_length` values starts
     * a block, and may end in a short one. 4-bit codes have the first value in the low nibble, and
     * 8-bit ones take a byte each. Their codebooks cannot be replaced. */
    KBIT_INT4 = 4,  /* (code - zero point) * scale, in blocks of any size */
    KBIT_NVFP4 = 5, /* E2M1 * (E4M3 scale code * factor), in blocks of 16 */
    KBIT_FP8 = 6,   /* E4M3 * scale, in blocks of any size. A NaN code gives an unspecified value */
    KBIT_INT8 = 7,  /* (code - 128) * scale, in blocks of any size */
} kbit_type4;

/* A low-bit tensor in its stored layout. With n values it has B = ceil(n / block_size) blocks. For
 * NF4 and FP4, set `absmax` for plain scales, or else `scale_codes`, `nested_absmax` and an offset.
 * Their first value is the high nibble, and their scale codes are in the signed dynamic codebook.
 */
typedef struct kbit_weight4 {
    size_t struct_size;
    kbit_type4 type;
    float nested_offset;
    int64_t block_size;
    const uint8_t *codes;                 /* ceil(n / 2), or n of 8 bits */
    const float *absmax;                  /* B */
    const uint8_t *scale_codes;           /* B */
    const float *nested_absmax;           /* ceil(B / 256) */
    const float *device_nested_offset;    /* optional: read instead of nested_offset */
    const kbit_codebook *codebook;        /* 16 values; NULL is the standard one of `type` */
    const kbit_codebook *nested_codebook; /* 256 values for scale_codes; NULL as above */
    /* Since 1.1. Optional, ceil(B / 256): an offset for each nested absmax, read instead of the two
     * above. With it, experts that were quantized apart can be joined without loss. */
    const float *nested_offsets;
    /* Since 1.2, for the types with row blocks alone. R rows have B = R * ceil(row_length /
     * block_size) blocks. row_length is the k of a product, and is even for 4-bit codes. */
    int64_t row_length;
    const void *scales;      /* B; NVFP4 has `scale_codes` instead */
    kbit_dtype scale_dtype;  /* of `scales` */
    uint32_t factor_per_row; /* 1 if there are R factors, and 0 if there is one */
    const float *factors;    /* NVFP4; NULL stands for 1 */
    /* INT4: B; NULL stands for 8. One above 127 gives unspecified values. */
    const uint8_t *zero_points;
} kbit_weight4;

/* Writes plain scales if `absmax` is set, or else nested ones. With plain scales a block that holds
 * a NaN or an infinity decodes to NaN. Nested scales cannot mark it: check `nonfinite_blocks`. */
typedef struct kbit_quantize4_args {
    size_t struct_size;
    kbit_dtype dtype;
    kbit_type4 type;
    int64_t count;
    int64_t block_size;
    const void *input;
    uint8_t *codes;
    float *absmax;
    uint8_t *scale_codes;
    float *nested_absmax;
    float *nested_offset;      /* one value */
    int64_t *nonfinite_blocks; /* optional, one value: set to the number of such blocks */
} kbit_quantize4_args;

/* Decodes values [first, first + count) of the tensor into output[0, count). */
typedef struct kbit_dequantize4_args {
    size_t struct_size;
    kbit_dtype dtype;
    uint32_t reserved;
    int64_t count;
    int64_t first;
    const kbit_weight4 *weight;
    void *output;
} kbit_dequantize4_args;

/* A block that holds a NaN or an infinity gets a NaN absmax. */
typedef struct kbit_quantize8_args {
    size_t struct_size;
    kbit_dtype dtype;
    uint32_t reserved;
    int64_t count;
    int64_t block_size;            /* any positive size */
    const kbit_codebook *codebook; /* 256 rising values; NULL is the signed dynamic one */
    const void *input;
    uint8_t *codes; /* count */
    float *absmax;  /* ceil(count / block_size) */
} kbit_quantize8_args;

typedef struct kbit_dequantize8_args {
    size_t struct_size;
    kbit_dtype dtype;
    uint32_t reserved;
    int64_t count;
    int64_t block_size;
    const kbit_codebook *codebook; /* 256 values; NULL is the signed dynamic one */
    const uint8_t *codes;
    const float *absmax;
    void *output;
} kbit_dequantize8_args;

KBIT_END_DECLS

#endif
