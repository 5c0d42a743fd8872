/* The arguments of the 4-bit and 8-bit codecs. */
#include "core/ops/request.h"

void describe_quantize4(request *call, kbit_quantize4_args *args) {
    const size_t size = check_dtype(call, args->dtype);
    const weight_format *format = check_format(call, "", args->type, args->block_size);
    if (format && !format->encoder)
        request_refuse(call, "type is KBIT_%s, which kbit reads but does not write; choose another",
                       format->name);
    CHECK_SIZE(count);
    const int64_t blocks = blocks_of(args->count, args->block_size);
    VECTOR(input, OPERAND_IN, size, args->count);
    VECTOR(codes, OPERAND_OUT, 1, blocks_of(args->count, 2));
    if (args->absmax) {
        VECTOR(absmax, OPERAND_OUT, sizeof(float), blocks);
        args->scale_codes = NULL;
        args->nested_absmax = args->nested_offset = NULL;
    } else {
        check_some_scales(call, "", args->count, args->scale_codes);
        VECTOR(scale_codes, OPERAND_OUT, 1, blocks);
        VECTOR(nested_absmax, OPERAND_OUT, sizeof(float), blocks_of(blocks, KBIT_NESTED_BLOCK));
        VECTOR(nested_offset, OPERAND_OUT | (blocks ? 0 : OPERAND_OPTIONAL), sizeof(float), 1);
    }
    VECTOR(nonfinite_blocks, OPERAND_OUT | OPERAND_OPTIONAL, sizeof(int64_t), 1);
    /* An empty tensor may have a NULL absmax. To the plugin that would ask for a nested offset. */
    if (!args->absmax && !args->nested_offset)
        args->absmax = (float *)(void *)args->nonfinite_blocks;
}

void describe_dequantize4(request *call, kbit_dequantize4_args *args) {
    const size_t size = check_head(call, args->dtype, args->reserved);
    CHECK_SIZE(count);
    CHECK_SIZE(first);
    describe_weight(call, &args->weight, args->count ? args->first + args->count : 0);
    VECTOR(output, OPERAND_OUT, size, args->count);
}

/* Returns the number of blocks. */
static int64_t check_blocks8(request *call, int64_t *count, int64_t *block_size) {
    check_size(call, "count", count);
    if (*block_size < 1)
        request_refuse(call, "block_size is %" PRId64 "; use any positive size, such as 4096",
                       *block_size);
    if (*block_size > LARGEST_EXTENT) /* one block either way */
        *block_size = LARGEST_EXTENT;
    return blocks_of(*count, *block_size);
}

void describe_quantize8(request *call, kbit_quantize8_args *args) {
    const size_t size = check_head(call, args->dtype, args->reserved);
    const int64_t blocks = check_blocks8(call, &args->count, &args->block_size);
    add_codebook(call, "codebook", &args->codebook, KBIT_CODEBOOK_DYNAMIC_SIGNED, true);
    VECTOR(input, OPERAND_IN, size, args->count);
    VECTOR(codes, OPERAND_OUT, 1, args->count);
    VECTOR(absmax, OPERAND_OUT, sizeof(float), blocks);
}

void describe_dequantize8(request *call, kbit_dequantize8_args *args) {
    const size_t size = check_head(call, args->dtype, args->reserved);
    const int64_t blocks = check_blocks8(call, &args->count, &args->block_size);
    add_codebook(call, "codebook", &args->codebook, KBIT_CODEBOOK_DYNAMIC_SIGNED, false);
    VECTOR(codes, OPERAND_IN, 1, args->count);
    VECTOR(absmax, OPERAND_IN, sizeof(float), blocks);
    VECTOR(output, OPERAND_OUT, size, args->count);
}
