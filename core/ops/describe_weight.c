/* The format and the arrays of a kbit_weight4. */
#include <string.h>

#include "core/ops/request.h"

enum { LONGEST_ROW = 1 << 30 };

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

const weight_format *check_format(request *call, const char *owner, kbit_type4 type,
                                  int64_t block_size) {
    const weight_format *format = format_of(type);
    if (!format) {
        refuse_type(call, owner, type);
        return NULL;
    }
    if (!format->largest_block) {
        if (block_size < 1)
            request_refuse(call, "%sblock_size is %" PRId64 "; use any positive size, such as 128",
                           owner, block_size);
    } else if (block_size < format->smallest_block || block_size > format->largest_block ||
               (block_size & (block_size - 1))) {
        refuse_block_size(call, owner, format, block_size);
    }
    request_needs(call, format->abi_minor, format->name);
    return format;
}

void check_some_scales(request *call, const char *owner, int64_t count,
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

static void refuse_field(request *call, const weight_format *format, const char *name,
                         bool is_set) {
    if (is_set)
        request_refuse(call, "weight.%s is set, which %s does not have; leave it zero", name,
                       format->name);
}

#define ONLY_IF(condition, field) refuse_field(call, format, #field, !(condition) && weight->field)

static void check_fields(request *call, const kbit_weight4 *weight, const weight_format *format) {
    const uint32_t traits = format->traits;
    const bool has_rows = traits & TRAIT_ROW_BLOCKS;
    if ((has_rows || traits & TRAIT_BYTE_SCALES) &&
        (weight->absmax || weight->nested_absmax || weight->nested_offset != 0 ||
         weight->device_nested_offset || weight->nested_offsets))
        request_refuse(call,
                       "the scales of %s are weight.%s alone; leave absmax, nested_absmax "
                       "and the offsets zero",
                       format->name, traits & TRAIT_BYTE_SCALES ? "scale_codes" : "scales");
    /* The core's own parts of a call carry the standard ones. */
    ONLY_IF(!has_rows || weight->codebook == call->device->standard[format->codebook], codebook);
    ONLY_IF(!has_rows || weight->nested_codebook == call->device->standard[format->scale_codebook],
            nested_codebook);
    ONLY_IF(has_rows, row_length);
    ONLY_IF(!(traits & TRAIT_HALF_SCALES), scale_codes);
    ONLY_IF(traits & TRAIT_HALF_SCALES, scales);
    ONLY_IF(traits & TRAIT_HALF_SCALES, scale_dtype);
    ONLY_IF(traits & TRAIT_FACTORS, factors);
    ONLY_IF(traits & TRAIT_FACTORS, factor_per_row);
    ONLY_IF(traits & TRAIT_ZERO_POINTS, zero_points);
}

/* Returns the blocks that hold the first `count` values. */
static int64_t describe_rows(request *call, kbit_weight4 *weight, const weight_format *format,
                             int64_t count) {
    const int64_t length = weight->row_length;
    const bool needs_even = !(format->traits & TRAITS_OF_BYTE_CODES);
    if (length < (count > 0) || length > LONGEST_ROW || (needs_even && length % 2))
        request_refuse(call, "weight.row_length is %" PRId64 "; use %s length from 1 to %d", length,
                       needs_even ? "an even" : "a", LONGEST_ROW);
    if (weight->factor_per_row > 1)
        request_refuse(call, "weight.factor_per_row is %" PRIu32 "; use 0 or 1",
                       weight->factor_per_row);
    if (call->status != KBIT_OK || count == 0) {
        weight->factors = NULL; /* it is not checked, so no plugin may read it */
        return 0;
    }
    if (weight->block_size > length && !format->largest_block)
        weight->block_size = length;
    WEIGHT_PART(factors, OPERAND_IN | OPERAND_OPTIONAL, sizeof(float),
                weight->factor_per_row ? blocks_of(count, length) : 1);
    return count / length * blocks_of(length, weight->block_size) +
           blocks_of(count % length, weight->block_size);
}

static void describe_float_scales(request *call, kbit_weight4 *weight, int64_t blocks) {
    const size_t size = kbit_dtype_size(weight->scale_dtype);
    if (size == 0)
        request_refuse(call, "weight.scale_dtype is %d; use KBIT_F32, KBIT_F16 or KBIT_BF16",
                       (int)weight->scale_dtype);
    WEIGHT_PART(scales, OPERAND_IN, size, blocks);
    WEIGHT_PART(zero_points, OPERAND_IN | OPERAND_OPTIONAL, 1, blocks);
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
    check_fields(call, weight, format);
    const int64_t blocks = format->traits & TRAIT_ROW_BLOCKS
                               ? describe_rows(call, weight, format, count)
                               : blocks_of(count, weight->block_size);
    WEIGHT_PART(codes, OPERAND_IN, 1,
                format->traits & TRAITS_OF_BYTE_CODES ? count : blocks_of(count, 2));
    if (format->traits & TRAIT_BYTE_SCALES) {
        WEIGHT_PART(scale_codes, OPERAND_IN, 1, blocks);
    } else if (format->traits & TRAIT_HALF_SCALES) {
        describe_float_scales(call, weight, blocks);
    } else if (weight->absmax) {
        WEIGHT_PART(absmax, OPERAND_IN, sizeof(float), blocks);
        weight->scale_codes = NULL;
        weight->nested_absmax = weight->device_nested_offset = weight->nested_offsets = NULL;
        weight->nested_codebook = NULL;
    } else {
        describe_nested_scales(call, weight, blocks);
    }
    add_codebook(call, "weight.codebook", &weight->codebook, format->codebook, false);
    if (format->scale_codebook)
        add_codebook(call, "weight.nested_codebook", &weight->nested_codebook,
                     format->scale_codebook, false);
}

void describe_matrices(request *call, const kbit_weight4 **field, int64_t count, int64_t k) {
    describe_weight(call, field, count);
    const kbit_weight4 *weight = &call->weight.value;
    if (call->status == KBIT_OK && count > 0 && weight->row_length && weight->row_length != k)
        request_refuse(call, "weight.row_length is %" PRId64 "; use k, which is %" PRId64,
                       weight->row_length, k);
}
