/* The arguments of the 4-bit and 8-bit codecs. */
#include <string.h>

#include "common/numerics/formats.h"
#include "core/ops/request.h"

static void refuse_type(request *call, const char *owner, kbit_type4 type) {
    char known[MESSAGE_CAPACITY / 8] = "";
    for (const weight_format *format = weight_formats; format->name; format++)
        text_append(known, sizeof known, "%sKBIT_%s",
                    !known[0]        ? ""
                    : format[1].name ? ", "
                                     : " or ",
                    format->name);
    request_refuse(call, "%stype is %d; use %s", owner, (int)type, known);
}

static void refuse_block_size(request *call, const char *owner, const weight_format *format,
                              int64_t block_size) {
    char known[MESSAGE_CAPACITY / 8] = "";
    for (int64_t size = format->smallest_block; size <= format->largest_block; size *= 2)
        text_append(known, sizeof known, "%s%" PRId64,
                    !known[0]                      ? ""
                    : size < format->largest_block ? ", "
                                                   : " or ",
                    size);
    request_refuse(call, "%sblock_size is %" PRId64 "; use %s", owner, block_size, known);
}

/* NULL if the type is refused. */
static const weight_format *check_format(request *call, const char *owner, kbit_type4 type,
                                         int64_t block_size) {
    const weight_format *format = format_of(type);
    if (!format) {
        refuse_type(call, owner, type);
        return NULL;
    }
    if (block_size < format->smallest_block || block_size > format->largest_block ||
        (block_size & (block_size - 1)))
        refuse_block_size(call, owner, format, block_size);
    request_needs(call, format->abi_minor, format->name);
    return format;
}

static void check_some_scales(request *call, const char *owner, int64_t count,
                              const uint8_t *scale_codes) {
    if (count > 0 && !scale_codes)
        request_refuse(call,
                       "%sabsmax is NULL, and so is scale_codes; set absmax for plain scales, "
                       "or scale_codes for nested ones",
                       owner);
}

#define WEIGHT_PART(field, ...)                                                                    \
    add_vector(call, "weight." #field, (void *)&weight->field, __VA_ARGS__)

static void describe_nested_scales(request *call, kbit_weight4 *weight, int64_t blocks) {
    const int64_t nested_blocks = blocks_of(blocks, KBIT_NESTED_BLOCK);
    check_some_scales(call, "weight.", blocks, weight->scale_codes);
    WEIGHT_PART(scale_codes, OPERAND_IN, 1, blocks);
    WEIGHT_PART(nested_absmax, OPERAND_IN, sizeof(float), nested_blocks);
    if (weight->nested_offsets) {
        request_needs(call, 1, "weight.nested_offsets");
        WEIGHT_PART(nested_offsets, OPERAND_IN, sizeof(float), nested_blocks);
        weight->device_nested_offset = NULL;
    }
    WEIGHT_PART(device_nested_offset, OPERAND_IN | OPERAND_OPTIONAL, sizeof(float), 1);
}

static void describe_byte_scales(request *call, kbit_weight4 *weight, const weight_format *format,
                                 int64_t blocks) {
    if (weight->absmax || weight->nested_absmax || weight->nested_offset != 0 ||
        weight->device_nested_offset || weight->nested_offsets)
        request_refuse(call,
                       "the scales of %s are weight.scale_codes alone; leave absmax, nested_absmax "
                       "and the offsets zero",
                       format->name);
    WEIGHT_PART(scale_codes, OPERAND_IN, 1, blocks);
}

/* A plugin finds NULL in the fields of every kind of scales but the weight's own. */
void describe_weight(request *call, const kbit_weight4 **field, int64_t count) {
    if (call->status != KBIT_OK)
        return;
    memset(&call->weight, 0, sizeof call->weight);
    kbit_weight4 *weight = &call->weight.value;
    call->status = struct_read(weight, sizeof *weight, *field, "weight");
    *field = weight;
    const weight_format *format = check_format(call, "weight.", weight->type, weight->block_size);
    if (!format)
        return;
    const int64_t blocks = blocks_of(count, weight->block_size);
    WEIGHT_PART(codes, OPERAND_IN, 1, blocks_of(count, 2));
    if (format->traits & TRAIT_BYTE_SCALES) {
        describe_byte_scales(call, weight, format, blocks);
    } else if (weight->absmax) {
        WEIGHT_PART(absmax, OPERAND_IN, sizeof(float), blocks);
        weight->scale_codes = NULL;
        weight->nested_absmax = weight->device_nested_offset = weight->nested_offsets = NULL;
        weight->nested_codebook = NULL;
    } else {
        describe_nested_scales(call, weight, blocks);
    }
    add_codebook(call, "weight.codebook", &weight->codebook, format->codebook, false);
    add_codebook(call, "weight.nested_codebook", &weight->nested_codebook, format->scale_codebook,
                 false);
}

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
