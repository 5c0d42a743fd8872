#include "checkpoint/schemes/packed.h"

static const packed_method *const methods[] = {&awq_method,  &compressed_method, &fp8_method,
                                               &gptq_method, &modelopt_method,   &mxfp4_method};

static const scheme packed_scheme = {.load = load_packed_weight};

static bool is_packed_part(const stored_tensor *tensor) {
    static const char *const endings[] = {"_scale_inv",    ".weight_scale",      ".weight_packed",
                                          ".weight_g_idx", ".weight_zero_point", ".qweight",
                                          ".qzeros",       ".pre_quant_scale",   ".act.scales",
                                          "_proj_blocks",  "_proj_scales",       "_proj.codes"};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (ends_with(tensor->name, endings[i]))
            return true;
    return false;
}

/* Refuses a tensor outside the modules that is named or typed as part of a packed one, since no
 * loader would use it. A lone file has no loader. */
static kbit_status refuse_stray_parts(const kbit_checkpoint *model) {
    for (size_t i = 0; model->config && i < model->tensor_count; i++) {
        const stored_tensor *tensor = &model->tensors[i];
        const bool is_fp8 = starts_with(tensor->type, "F8_") && *model_quant_method(model);
        if (tensor->module < 0 && (is_fp8 || is_packed_part(tensor)))
            return FAIL(KBIT_ERROR_UNSUPPORTED,
                        "%s: tensor '%s' (%s) is part of a quantized module in a form that kbit "
                        "does not read. Start from the original model",
                        model->path, tensor->name, tensor->type);
    }
    return KBIT_OK;
}

bool is_packed_settings_name(const char *name) {
    return same_text(name, "quantize_config.json") || same_text(name, "quant_config.json") ||
           same_text(name, "hf_quant_config.json");
}

static kbit_status add_module(kbit_checkpoint *model, const packed_module *packed) {
    stored_module *module;
    TRY(module_add(model, &packed_scheme, packed->codes, packed->codes_suffix,
                   packed->experts ? "" : WEIGHT_SUFFIX, &module));
    module->packed = malloc(sizeof *packed);
    if (!module->packed)
        return OUT_OF_MEMORY();
    *module->packed = *packed;
    module->format = packed->format;
    module->dtype = model->dtype;
    module->block_size = packed->group;
    for (int i = 0; i < packed->part_count; i++)
        TRY(module_claim(model, module, packed->parts[i]));
    if (!packed->experts)
        return module_set_shape(model, module, (int64_t[]){packed->n, packed->k}, 2);
    module->is_transposed = packed->is_transposed;
    module->bias =
        model_tensor_beside(model, module->name, strlen(module->name), STACK_BIAS_SUFFIX);
    return module_set_shape(model, module,
                            (int64_t[]){packed->experts, packed_height(packed), packed->k}, 3);
}

static kbit_status add_modules(kbit_checkpoint *model, const packed_method *method) {
    const json_t *settings = json_object_get(model->config, QUANTIZATION_KEY);
    const size_t others = model->module_count;
    TRY(method->check ? method->check(model, settings) : KBIT_OK);
    for (size_t i = 0; i < model->tensor_count; i++) {
        packed_module module = {.model = model, .block_rows = 1};
        if (model->tensors[i].module < 0)
            TRY(method->recognise(&module, &model->tensors[i], settings));
        if (module.codes)
            TRY(add_module(model, &module));
    }
    TRY(refuse_stray_parts(model));
    return model->module_count > others ? KBIT_OK
                                        : NOT_READ(model, "%s", "any of its tensors as such");
}

static kbit_status add_by_method(kbit_checkpoint *model) {
    const char *name = model_quant_method(model);
    /* Beside bitsandbytes' modules, tensors of unknown kinds pass through. */
    if (!*name || same_text(name, "bitsandbytes"))
        return model->module_count ? KBIT_OK : refuse_stray_parts(model);
    for (size_t i = 0; i < COUNT_OF(methods); i++)
        if (same_text(name, methods[i]->name))
            return add_modules(model, methods[i]);
    return FAIL(KBIT_ERROR_UNSUPPORTED,
                "%s is already quantized with '%s', which kbit does not read. Start from the "
                "original model",
                model->path, name);
}

kbit_status model_find_packed_modules(kbit_checkpoint *model) {
    const size_t others = model->module_count;
    const kbit_status status = add_by_method(model);
    if (!is_refusal(status)) {
        model->packed_count = model->module_count - others;
        return status;
    }
    model_drop_modules(model, others);
    model->refusal_status = status;
    return format_text(&model->refusal, "%s", kbit_last_error());
}
