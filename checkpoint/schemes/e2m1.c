/* E2M1 weights as ModelOpt stores NVFP4, and as gpt-oss stores its experts in MXFP4. */
#include "checkpoint/schemes/packed.h"

static kbit_status check_modelopt(const kbit_checkpoint *model, const json_t *settings) {
    const char *algorithm = json_text_of(settings, "quant_algo");
    if (!same_text(algorithm, "NVFP4"))
        return NOT_READ(model, "quant_algo '%s'", algorithm);
    TRY(refuse_setting(model, settings, "kv_cache_scheme", "a quantized cache"));
    return refuse_setting(model, settings, "kv_cache_quant_algo", "a quantized cache");
}

static kbit_status recognise_modelopt(packed_module *module, const stored_tensor *tensor,
                                      const json_t *settings) {
    (void)settings;
    if (!packed_start(module, tensor, WEIGHT_SUFFIX, "U8"))
        return KBIT_OK;
    module->format = KBIT_FORMAT_NVFP4;
    module->k *= 2;
    module->group = NVFP4_GROUP;
    packed_skip_activations(module);
    TRY(packed_part(module, ".weight_scale", "F8_E4M3", module->n, packed_groups(module),
                    &module->scales));
    return packed_part(module, ".weight_scale_2", NULL, 1, 1, &module->factor);
}

static kbit_status recognise_mxfp4(packed_module *module, const stored_tensor *tensor,
                                   const json_t *settings) {
    (void)settings;
    if (!ends_with(tensor->name, BLOCKS_SUFFIX) || !same_text(tensor->type, "U8") ||
        tensor->rank != 4 || tensor->shape[3] != MXFP4_GROUP / 2 || tensor->count == 0)
        return KBIT_OK;
    module->codes = tensor;
    module->codes_suffix = BLOCKS_SUFFIX;
    module->format = KBIT_FORMAT_MXFP4;
    module->experts = tensor->shape[0];
    module->is_transposed = true;
    module->n = tensor->shape[0] * tensor->shape[1];
    module->k = tensor->shape[2] * MXFP4_GROUP;
    module->group = MXFP4_GROUP;
    return packed_part(module, "_scales", "U8", module->n, tensor->shape[2], &module->scales);
}

const packed_method modelopt_method = {"modelopt", check_modelopt, recognise_modelopt};
const packed_method mxfp4_method = {"mxfp4", NULL, recognise_mxfp4};
