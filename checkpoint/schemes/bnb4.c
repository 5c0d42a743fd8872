#include "checkpoint/schemes/bnb4.h"

#include <float.h>
#include <math.h>

enum { MAX_STATE_BYTES = 4096 };

static const struct {
    kbit_type4 type;
    const char *state_suffix;
} types[] = {
    [KBIT_FORMAT_NF4] = {KBIT_NF4, STATE_INFIX "nf4"},
    [KBIT_FORMAT_FP4] = {KBIT_FP4, STATE_INFIX "fp4"},
};

const weight_format *bnb4_weight_format(kbit_format format) {
    return format_of(types[format].type);
}

const char *bnb4_state_suffix(kbit_format format) {
    return types[format].state_suffix;
}

static kbit_status claim_nested_scales(kbit_checkpoint *model, stored_module *module,
                                       const json_t *state, int64_t blocks) {
    const json_int_t block_size = json_integer_value(json_object_get(state, "nested_blocksize"));
    if (block_size != KBIT_NESTED_BLOCK)
        return BAD_MODULE("has nested_blocksize %lld, not %d", block_size, KBIT_NESTED_BLOCK);
    const json_t *offset = json_object_get(state, "nested_offset");
    if (!json_is_number(offset) || fabs(json_number_value(offset)) > FLT_MAX)
        return BAD_MODULE("has no finite %s", "nested_offset");
    module->nested_offset = (float)json_number_value(offset);
    const char *stem = module->codes->name;
    TRY(module_claim_part(model, module, stem, ABSMAX_SUFFIX, "U8", blocks, &module->absmax));
    TRY(module_claim_part(model, module, stem, NESTED_ABSMAX_SUFFIX, "F32",
                          ceil_div(blocks, KBIT_NESTED_BLOCK), &module->nested_absmax));
    return module_claim_part(model, module, stem, NESTED_CODEBOOK_SUFFIX, "F32", CODEBOOK8_SIZE,
                             &module->nested_codebook);
}

static kbit_status apply_state(kbit_checkpoint *model, stored_module *module, const json_t *state) {
    const char *type = json_text_of(state, "quant_type");
    if (!same_text(type, kbit_format_name(module->format)))
        return BAD_MODULE("is named %s, but has quant_type '%s'", kbit_format_name(module->format),
                          type);
    module->dtype = dtype_from_torch_name(json_text_of(state, "dtype"));
    if (!module->dtype)
        return BAD_MODULE("has dtype '%s', not float32, float16 or bfloat16",
                          json_text_of(state, "dtype"));
    module->block_size = json_integer_value(json_object_get(state, "blocksize"));
    if (!is_block4_size(module->block_size))
        return BAD_MODULE("has blocksize %lld, not " BLOCK4_SIZES, (long long)module->block_size);
    int64_t shape[MAX_RANK];
    int64_t count;
    int rank;
    if (!json_to_shape(json_object_get(state, "shape"), shape, &rank, &count))
        return BAD_MODULE("has a shape that overflows, or is no list of up to %d sizes", MAX_RANK);
    TRY(module_set_shape(model, module, shape, rank));
    if (module->codes->bytes != (uint64_t)ceil_div(count, 2))
        return BAD_MODULE("has %lld weights, but %llu bytes of codes", (long long)count,
                          (unsigned long long)module->codes->bytes);
    const char *stem = module->codes->name;
    TRY(module_claim_part(model, module, stem, CODEBOOK_SUFFIX, "F32", CODEBOOK4_SIZE,
                          &module->codebook));
    const int64_t blocks = ceil_div(count, module->block_size);
    if (json_object_get(state, "nested_blocksize"))
        return claim_nested_scales(model, module, state, blocks);
    return module_claim_part(model, module, stem, ABSMAX_SUFFIX, "F32", blocks, &module->absmax);
}

static kbit_status read_state(const kbit_checkpoint *model, const stored_tensor *tensor,
                              json_t **state) {
    char bytes[MAX_STATE_BYTES];
    if (tensor->bytes > sizeof bytes)
        return MALFORMED("%s: tensor '%s' is longer than %d bytes", model->path, tensor->name,
                         MAX_STATE_BYTES);
    TRY(model_read(model, tensor, 0, tensor->bytes, bytes));
    char *label;
    TRY(format_text(&label, "%s: tensor '%s'", model->path, tensor->name));
    const json_text text = {.label = label, .all = {bytes, bytes + tensor->bytes}};
    const kbit_status status = json_text_decode(&text, text.all, state);
    free(label);
    return status;
}

static kbit_status add_module4(kbit_checkpoint *model, const stored_tensor *codes,
                               const stored_tensor *state_tensor, kbit_format format) {
    stored_module *module;
    const char *suffix = ends_with(codes->name, WEIGHT_SUFFIX) ? WEIGHT_SUFFIX : "";
    TRY(module_add(model, &bnb4_scheme, codes, suffix, suffix, &module));
    module->format = format;
    TRY(module_claim(model, module, state_tensor));
    json_t *state;
    TRY(read_state(model, state_tensor, &state));
    const kbit_status status = apply_state(model, module, state);
    json_decref(state);
    return status;
}

static kbit_status recognise(kbit_checkpoint *model, const stored_tensor *codes) {
    const char *name = codes->name;
    for (size_t format = 0; format < COUNT_OF(types); format++) {
        const char *suffix = types[format].state_suffix;
        const stored_tensor *state =
            suffix ? model_tensor_beside(model, name, strlen(name), suffix) : NULL;
        if (state)
            TRY(add_module4(model, codes, state, (kbit_format)format));
    }
    return KBIT_OK;
}

static bool is_part_name(const char *name) {
    return strstr(name, STATE_INFIX) || ends_with(name, WEIGHT_SUFFIX ABSMAX_SUFFIX);
}

/* Leaves *codebook NULL if the file has the standard values, for which kernels may be faster. */
static kbit_status load_codebook(const kbit_checkpoint *model, const stored_tensor *tensor,
                                 kbit_codebook_id standard, kbit_device *device,
                                 const kbit_codebook **codebook) {
    if (!tensor)
        return KBIT_OK;
    float values[CODEBOOK8_SIZE];
    TRY(model_read(model, tensor, 0, tensor->bytes, values));
    if (memcmp((const void *)values, (const void *)kbit_codebook_values(standard, NULL),
               tensor->bytes) == 0)
        return KBIT_OK;
    const kbit_status status = kbit_codebook_create(device, values, (int)tensor->count, codebook);
    if (status == KBIT_ERROR_ARGUMENT)
        return MALFORMED("%s: tensor '%s': %s", model->path, tensor->name, kbit_last_error());
    return status;
}

kbit_status load_weight4(const kbit_checkpoint *model, const stored_module *module,
                         loaded_layer *loaded) {
    device_pool *pool = &loaded->pool;
    kbit_weight4 *weight = &loaded->weight;
    const weight_format *format = bnb4_weight_format(module->format);
    *weight = (kbit_weight4){.struct_size = sizeof *weight,
                             .type = format->type,
                             .nested_offset = module->nested_offset,
                             .block_size = module->block_size};
    loaded->layer.weight4 = weight;
    TRY(device_pool_load(pool, model, module->codes, &weight->codes));
    TRY(load_codebook(model, module->codebook, format->codebook, pool->device, &weight->codebook));
    if (!module->nested_absmax)
        return device_pool_load(pool, model, module->absmax, &weight->absmax);
    TRY(device_pool_load(pool, model, module->absmax, &weight->scale_codes));
    TRY(device_pool_load(pool, model, module->nested_absmax, &weight->nested_absmax));
    return load_codebook(model, module->nested_codebook, format->scale_codebook, pool->device,
                         &weight->nested_codebook);
}

const scheme bnb4_scheme = {recognise, is_part_name, load_weight4};
