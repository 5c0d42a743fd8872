#include "checkpoint/schemes/bnb8.h"

static kbit_status claim_int8_layout(kbit_checkpoint *model, stored_module *module) {
    static const char *const layouts[] = {"row", "col32", "col_turing", "col_ampere"};
    if (!model_tensor_beside(model, module->name, strlen(module->name), INT8_LAYOUT_SUFFIX))
        return KBIT_OK;
    const stored_tensor *tensor;
    TRY(module_claim_part(model, module, module->name, INT8_LAYOUT_SUFFIX, "U8", 1, &tensor));
    uint8_t layout;
    TRY(model_read(model, tensor, 0, sizeof layout, &layout));
    if (layout == 0)
        return KBIT_OK;
    return BAD_MODULE("has the old tiled weight_format %d (%s): quantize the original model again",
                      layout, layout < COUNT_OF(layouts) ? layouts[layout] : "unknown");
}

static kbit_status add_module8(kbit_checkpoint *model, const stored_tensor *codes) {
    stored_module *module;
    TRY(module_add(model, &bnb8_scheme, codes, WEIGHT_SUFFIX, WEIGHT_SUFFIX, &module));
    module->format = KBIT_FORMAT_INT8;
    module->dtype = model->dtype;
    if (!same_text(codes->type, "I8") || codes->rank != 2)
        return BAD_MODULE("has int8 scales, but '%s' is no matrix of I8", codes->name);
    TRY(module_set_shape(model, module, codes->shape, codes->rank));
    TRY(module_claim_part(model, module, module->name, INT8_ABSMAX_SUFFIX, "F32", module->n,
                          &module->absmax));
    return claim_int8_layout(model, module);
}

static kbit_status recognise(kbit_checkpoint *model, const stored_tensor *codes) {
    const char *name = codes->name;
    if (ends_with(name, WEIGHT_SUFFIX) &&
        model_tensor_beside(model, name, length_without(name, WEIGHT_SUFFIX), INT8_ABSMAX_SUFFIX))
        return add_module8(model, codes);
    return KBIT_OK;
}

static bool is_part_name(const char *name) {
    return ends_with(name, INT8_ABSMAX_SUFFIX) || ends_with(name, INT8_LAYOUT_SUFFIX);
}

static kbit_status load(const kbit_checkpoint *model, const stored_module *module,
                        loaded_layer *loaded) {
    const json_t *threshold =
        json_object_get(json_object_get(model->config, QUANTIZATION_KEY), "llm_int8_threshold");
    const bool is_set = json_is_number(threshold) && json_number_value(threshold) >= 0;
    loaded->layer.int8_threshold = is_set ? json_number_value(threshold) : INT8_OUTLIER_THRESHOLD;
    TRY(device_pool_load(&loaded->pool, model, module->codes, &loaded->layer.int8_codes));
    return device_pool_load(&loaded->pool, model, module->absmax, &loaded->layer.int8_absmax);
}

const scheme bnb8_scheme = {recognise, is_part_name, load};
