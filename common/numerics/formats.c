#include "common/numerics/formats.h"

/* The midpoints of neighbouring values of the codebook, in f32. */
static const encoder4 nf4_encoder = {
    .zero_code = 7,
    .threshold_count = 15,
    .thresholds = {-0.8480964F, -0.6106329F, -0.45999527F, -0.33967942F, -0.2346074F, -0.13791174F,
                   -0.045525018F, 0.03979015F, 0.12025525F, 0.20352125F, 0.29201376F, 0.38931254F,
                   0.50166345F, 0.6427869F, 0.86147845F},
};

static const encoder4 fp4_encoder = {
    .has_sign_bit = true,
    .codes_by_rank = 0x32547610U,
    .threshold_count = 7,
    .thresholds = {0.00260417F, 0.0859375F, 0.20833333F, 0.29166667F, 0.4166667F, 0.583333F,
                   0.8333333F},
};

const weight_format weight_formats[] = {
    {.type = KBIT_NF4,
     .name = "NF4",
     .codebook = KBIT_CODEBOOK_NF4,
     .scale_codebook = KBIT_CODEBOOK_DYNAMIC_SIGNED,
     .smallest_block = KBIT_BLOCK4_MIN,
     .largest_block = KBIT_BLOCK4_MAX,
     .encoder = &nf4_encoder},
    {.type = KBIT_FP4,
     .name = "FP4",
     .codebook = KBIT_CODEBOOK_FP4,
     .scale_codebook = KBIT_CODEBOOK_DYNAMIC_SIGNED,
     .smallest_block = KBIT_BLOCK4_MIN,
     .largest_block = KBIT_BLOCK4_MAX,
     .encoder = &fp4_encoder},
    {.type = KBIT_MXFP4,
     .name = "MXFP4",
     .abi_minor = 1,
     .traits = TRAIT_LOW_NIBBLE_FIRST | TRAIT_BYTE_SCALES,
     .codebook = KBIT_CODEBOOK_E2M1,
     .scale_codebook = KBIT_CODEBOOK_E8M0,
     .smallest_block = 32,
     .largest_block = 32},
    {.type = KBIT_INT4,
     .name = "INT4",
     .abi_minor = 2,
     .traits = TRAIT_LOW_NIBBLE_FIRST | TRAIT_ROW_BLOCKS | TRAIT_HALF_SCALES | TRAIT_ZERO_POINTS,
     .codebook = KBIT_CODEBOOK_INT4},
    {.type = KBIT_NVFP4,
     .name = "NVFP4",
     .abi_minor = 2,
     .traits = TRAIT_LOW_NIBBLE_FIRST | TRAIT_ROW_BLOCKS | TRAIT_BYTE_SCALES | TRAIT_FACTORS,
     .codebook = KBIT_CODEBOOK_E2M1,
     .scale_codebook = KBIT_CODEBOOK_E4M3,
     .smallest_block = 16,
     .largest_block = 16},
    {.type = KBIT_FP8,
     .name = "FP8",
     .abi_minor = 2,
     .traits = TRAIT_FP8_CODES | TRAIT_ROW_BLOCKS | TRAIT_HALF_SCALES,
     .codebook = KBIT_CODEBOOK_E4M3},
    {.type = KBIT_INT8,
     .name = "INT8",
     .abi_minor = 2,
     .traits = TRAIT_INT8_CODES | TRAIT_ROW_BLOCKS | TRAIT_HALF_SCALES,
     .codebook = KBIT_CODEBOOK_INT8},
    {0},
};

const weight_format *format_of(kbit_type4 type) {
    for (const weight_format *format = weight_formats; format->name; format++)
        if (format->type == type)
            return format;
    return NULL;
}

static bool has_flat_blocks(const kbit_weight4 *weight) {
    const int64_t size = weight->block_size;
    return size >= KBIT_BLOCK4_MIN && size <= KBIT_BLOCK4_MAX && !(size & (size - 1)) &&
           !(weight->row_length & (size - 1));
}

uint32_t weight_traits(const kbit_weight4 *weight) {
    const uint32_t absent = (has_flat_blocks(weight) ? TRAIT_ROW_BLOCKS : 0) |
                            (weight->scale_dtype == KBIT_F32 ? TRAIT_HALF_SCALES : 0) |
                            (weight->zero_points ? 0 : TRAIT_ZERO_POINTS) |
                            (weight->factors ? 0 : TRAIT_FACTORS);
    return (format_of(weight->type)->traits & ~absent) |
           (weight->nested_offsets ? TRAIT_NESTED_OFFSETS : 0);
}
