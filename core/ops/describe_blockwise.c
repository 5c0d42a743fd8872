/* The arguments of the 4-bit and 8-bit codecs. */
#include <string.h>

#include "core/ops/request.h"

static void check_format4(request *call, const char *owner, kbit_type4 type, int64_t block_size) {
    if (type != KBIT_NF4 && type != KBIT_FP4)
        request_refuse(call, "%stype is %d; use KBIT_NF4 or KBIT_FP4", owner, (int)type);
    if (block_size < KBIT_BLOCK4_MIN || block_size > KBIT_BLOCK4_MAX ||
        (block_size & (block_size - 1)))
        request_refuse(call,
                       "%sblock_size is %" PRId64 "; use 32, 64, 128, 256, 512, 1024, 2048 or 4096",
                       owner, block_size);
}

static void check_some_scales(request *call, const char *owner, int64_t count,
                              const uint8_t *scale_codes) {
    if (count > 0 && !scale_codes)
        request_refuse(call,
                       "%sabsmax is NULL, and so is scale_codes; set absmax for plain scales, "
                       "or scale_codes for nested ones",
                       owner);
}

void describe_weight(request *call, const kbit_weight4 **field, int64_t count) {
    if (call->status != KBIT_OK)
        return;
    memset(&call->weight, 0, sizeof call->weight);
    kbit_weight4 *weight = &call->weight.value;
    call->status = struct_read(weight, sizeof *weight, *field, "weight");
    *field = weight;
    check_format4(call, "weight.", weight->type, weight->block_size);
    const int64_t blocks = blocks_of(count, weight->block_size);
    add_vector(call, "weight.codes", (void *)&weight->codes, OPERAND_IN, 1, blocks_of(count, 2));
    if (weight->absmax) {
        add_vector(call, "weight.absmax", (void *)&weight->absmax, OPERAND_IN, sizeof(float),
                   blocks);
        weight->scale_codes = NULL;
        weight->nested_absmax = weight->device_nested_offset = NULL;
        weight->nested_codebook = NULL;
    } else {
        check_some_scales(call, "weight.", count, weight->scale_codes);
        add_vector(call, "weight.scale_codes", (void *)&weight->scale_codes, OPERAND_IN, 1, blocks);
        add_vector(call, "weight.nested_absmax", (void *)&weight->nested_absmax, OPERAND_IN,
                   sizeof(float), blocks_of(blocks, KBIT_NESTED_BLOCK));
        add_vector(call, "weight.device_nested_offset", (void *)&weight->device_nested_offset,
                   OPERAND_IN | OPERAND_OPTIONAL, sizeof(float), 1);
    }
    add_codebook(call, "weight.codebook", &weight->codebook,
                 weight->type == KBIT_FP4 ? KBIT_CODEBOOK_FP4 : KBIT_CODEBOOK_NF4, false);
    add_codebook(call, "weight.nested_codebook", &weight->nested_codebook,
                 KBIT_CODEBOOK_DYNAMIC_SIGNED, false);
}

void describe_quantize4(request *call, kbit_quantize4_args *args) {
    const size_t size = check_dtype(call, args->dtype);
    check_format4(call, "", args->type, args->block_size);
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
