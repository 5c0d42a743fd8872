/* Recognises quantized modules by their tensors, and checks that the parts fit together. */
#include <float.h>
#include <math.h>

#include "checkpoint/model/model.h"

enum { MAX_STATE_BYTES = 4096 };

#define BAD_MODULE(format, ...)                                                                    \
    MALFORMED("%s: module '%s' " format, model->path, module->name, __VA_ARGS__)

const char *kbit_format_name(kbit_format format) {
    static const char *const names[] = {
        [KBIT_FORMAT_NF4] = "nf4", [KBIT_FORMAT_FP4] = "fp4", [KBIT_FORMAT_INT8] = "int8"};
    return (size_t)format < COUNT_OF(names) ? names[format] : NULL;
}

/* Marks a tensor as part of the newest module. */
static kbit_status claim(kbit_checkpoint *model, stored_module *module, const stored_tensor *part) {
    if (part->module >= 0)
        return BAD_MODULE("has two states, which share tensor '%s'", part->name);
    model->tensors[part - model->tensors].module = (int)model->module_count - 1;
    module->bytes += part->bytes;
    return KBIT_OK;
}

static kbit_status claim_part(kbit_checkpoint *model, stored_module *module, const char *stem,
                              const char *suffix, const char *type, int64_t count,
                              const stored_tensor **part) {
    *part = model_tensor_beside(model, stem, strlen(stem), suffix);
    if (!*part)
        return BAD_MODULE("lacks its tensor '%s%s'", stem, suffix);
    if (!same_text((*part)->type, type) || (*part)->count != count)
        return BAD_MODULE("needs %lld values of %s in '%s', not %lld of %s", (long long)count, type,
                          (*part)->name, (long long)(*part)->count, (*part)->type);
    return claim(model, module, *part);
}

static kbit_status add_module(kbit_checkpoint *model, const stored_tensor *codes,
                              stored_module **added) {
    TRY(grow_array(&model->modules, model->module_count, sizeof *model->modules));
    stored_module *module = *added = &model->modules[model->module_count++];
    *module = (stored_module){.codes = codes};
    const size_t length = length_without(codes->name, WEIGHT_SUFFIX);
    module->bias = model_tensor_beside(model, codes->name, length, BIAS_SUFFIX);
    TRY(format_text(&module->name, "%.*s", (int)length, codes->name));
    return claim(model, module, codes);
}

static kbit_status set_shape(const kbit_checkpoint *model, stored_module *module,
                             const int64_t *shape, int rank) {
    module->shape = calloc(rank + 1, sizeof *shape);
    if (!module->shape)
        return OUT_OF_MEMORY();
    memcpy(module->shape, shape, rank * sizeof *shape);
    module->rank = rank;
    module->k = rank ? shape[rank - 1] : 1;
    module->n = 1;
    for (int i = 0; i + 1 < rank; i++)
        module->n *= shape[i];
    if (module->bias && (!module->bias->dtype || module->bias->count != module->n))
        return BAD_MODULE("has %lld outputs, but a bias of %lld values of %s", (long long)module->n,
                          (long long)module->bias->count, module->bias->type);
    return KBIT_OK;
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
    TRY(claim_part(model, module, stem, ABSMAX_SUFFIX, "U8", blocks, &module->absmax));
    TRY(claim_part(model, module, stem, NESTED_ABSMAX_SUFFIX, "F32",
                   ceil_div(blocks, KBIT_NESTED_BLOCK), &module->nested_absmax));
    return claim_part(model, module, stem, NESTED_CODEBOOK_SUFFIX, "F32", CODEBOOK8_SIZE,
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
    TRY(set_shape(model, module, shape, rank));
    if (module->codes->bytes != (uint64_t)ceil_div(count, 2))
        return BAD_MODULE("has %lld weights, but %llu bytes of codes", (long long)count,
                          (unsigned long long)module->codes->bytes);
    const char *stem = module->codes->name;
    TRY(claim_part(model, module, stem, CODEBOOK_SUFFIX, "F32", CODEBOOK4_SIZE, &module->codebook));
    const int64_t blocks = ceil_div(count, module->block_size);
    if (json_object_get(state, "nested_blocksize"))
        return claim_nested_scales(model, module, state, blocks);
    return claim_part(model, module, stem, ABSMAX_SUFFIX, "F32", blocks, &module->absmax);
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
    TRY(add_module(model, codes, &module));
    module->format = format;
    TRY(claim(model, module, state_tensor));
    json_t *state;
    TRY(read_state(model, state_tensor, &state));
    const kbit_status status = apply_state(model, module, state);
    json_decref(state);
    return status;
}

static kbit_status claim_int8_layout(kbit_checkpoint *model, stored_module *module) {
    static const char *const layouts[] = {"row", "col32", "col_turing", "col_ampere"};
    if (!model_tensor_beside(model, module->name, strlen(module->name), INT8_LAYOUT_SUFFIX))
        return KBIT_OK;
    const stored_tensor *tensor;
    TRY(claim_part(model, module, module->name, INT8_LAYOUT_SUFFIX, "U8", 1, &tensor));
    uint8_t layout;
    TRY(model_read(model, tensor, 0, sizeof layout, &layout));
    if (layout == 0)
        return KBIT_OK;
    return BAD_MODULE("has the old tiled weight_format %d (%s): quantize the original model again",
                      layout, layout < COUNT_OF(layouts) ? layouts[layout] : "unknown");
}

static kbit_status add_module8(kbit_checkpoint *model, const stored_tensor *codes) {
    stored_module *module;
    TRY(add_module(model, codes, &module));
    module->format = KBIT_FORMAT_INT8;
    module->dtype = model->dtype;
    if (!same_text(codes->type, "I8") || codes->rank != 2)
        return BAD_MODULE("has int8 scales, but '%s' is no matrix of I8", codes->name);
    TRY(set_shape(model, module, codes->shape, codes->rank));
    TRY(claim_part(model, module, module->name, INT8_ABSMAX_SUFFIX, "F32", module->n,
                   &module->absmax));
    return claim_int8_layout(model, module);
}

/* What config.json says, or else the type of the largest tensor that is no scale. */
static kbit_dtype model_dtype(const kbit_checkpoint *model) {
    kbit_dtype dtype = dtype_from_torch_name(json_text_of(model->config, "dtype"));
    if (!dtype)
        dtype = dtype_from_torch_name(json_text_of(model->config, "torch_dtype"));
    if (dtype)
        return dtype;
    int64_t largest = 0;
    for (size_t i = 0; i < model->tensor_count; i++) {
        const stored_tensor *tensor = &model->tensors[i];
        if (tensor->dtype && tensor->count > largest &&
            !ends_with(tensor->name, INT8_ABSMAX_SUFFIX)) {
            largest = tensor->count;
            dtype = tensor->dtype;
        }
    }
    return dtype ? dtype : KBIT_F32;
}

static kbit_status recognise(kbit_checkpoint *model, const stored_tensor *codes) {
    const char *name = codes->name;
    const stored_tensor *state = model_tensor_beside(model, name, strlen(name), STATE_INFIX "nf4");
    if (state)
        TRY(add_module4(model, codes, state, KBIT_FORMAT_NF4));
    state = model_tensor_beside(model, name, strlen(name), STATE_INFIX "fp4");
    if (state)
        TRY(add_module4(model, codes, state, KBIT_FORMAT_FP4));
    if (ends_with(name, WEIGHT_SUFFIX) &&
        model_tensor_beside(model, name, length_without(name, WEIGHT_SUFFIX), INT8_ABSMAX_SUFFIX))
        TRY(add_module8(model, codes));
    return KBIT_OK;
}

static bool is_part_name(const char *name) {
    return strstr(name, STATE_INFIX) || ends_with(name, INT8_ABSMAX_SUFFIX) ||
           ends_with(name, INT8_LAYOUT_SUFFIX) || ends_with(name, WEIGHT_SUFFIX ABSMAX_SUFFIX);
}

kbit_status model_find_modules(kbit_checkpoint *model) {
    model->dtype = model_dtype(model);
    for (size_t i = 0; i < model->tensor_count; i++)
        TRY(recognise(model, &model->tensors[i]));
    for (size_t i = 0; i < model->tensor_count; i++)
        if (model->tensors[i].module < 0 && is_part_name(model->tensors[i].name))
            return MALFORMED("%s: tensor '%s' is part of a quantized module whose other tensors "
                             "are missing%s",
                             model->path, model->tensors[i].name,
                             model->is_folder ? "" : "; if this is a shard, give its folder");
    return KBIT_OK;
}

int64_t kbit_checkpoint_find_module(const kbit_checkpoint *checkpoint, const char *name) {
    if (!checkpoint || !name || strlen(name) > MAX_NAME_BYTES)
        return -1;
    const stored_tensor *codes = model_tensor_beside(checkpoint, name, strlen(name), WEIGHT_SUFFIX);
    if (!codes)
        codes = model_tensor(checkpoint, name);
    if (!codes || codes->module < 0 || !same_text(checkpoint->modules[codes->module].name, name))
        return -1;
    return codes->module;
}

kbit_status kbit_checkpoint_get_module(const kbit_checkpoint *checkpoint, int64_t module,
                                       kbit_module_info *info) {
    REQUIRE(checkpoint);
    TRY(check_number("module", module, checkpoint->module_count));
    const stored_module *stored = &checkpoint->modules[module];
    const kbit_module_info ours = {
        .name = stored->name,
        .format = stored->format,
        .dtype = stored->dtype,
        .n = stored->n,
        .k = stored->k,
        .block_size = stored->block_size,
        .nested = stored->nested_absmax != NULL,
        .rank = stored->rank,
        .shape = stored->shape,
        .bytes = stored->bytes,
        .codes_tensor = stored->codes - checkpoint->tensors,
        .bias_tensor = stored->bias ? stored->bias - checkpoint->tensors : -1,
    };
    return give_struct(info, &ours, sizeof ours, "kbit_module_info");
}
