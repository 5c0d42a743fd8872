/* E2M1 weights as ModelOpt stores NVFP4, and as gpt-oss stores its experts in MXFP4. */
#include "checkpoint/schemes/packed.h"

enum { NVFP4_GROUP = 16, MXFP4_GROUP = 32 };

kbit_status recognise_modelopt(packed_module *module, const stored_tensor *tensor,
                               const json_t *settings) {
    const char *algorithm = json_text_of(settings, "quant_algo");
    if (!same_text(algorithm, "NVFP4"))
        return NOT_READ(module, "quant_algo '%s'", algorithm);
    if (!packed_start(module, tensor, WEIGHT_SUFFIX, "U8"))
        return KBIT_OK;
    module->meaning = CODES_E2M1;
    module->bits = 4;
    module->n = tensor->shape[0];
    module->k = tensor->shape[1] * 2;
    module->group = NVFP4_GROUP;
    packed_optional_part(module, ".input_scale");
    TRY(packed_part(module, ".weight_scale", "F8_E4M3", module->n, ceil_div(module->k, NVFP4_GROUP),
                    &module->scales));
    return packed_part(module, ".weight_scale_2", NULL, 1, 1, &module->factor);
}

kbit_status recognise_mxfp4(packed_module *module, const stored_tensor *tensor,
                            const json_t *settings) {
    (void)settings;
    if (!ends_with(tensor->name, "_blocks") || !same_text(tensor->type, "U8") ||
        tensor->rank != 4 || tensor->shape[3] != MXFP4_GROUP / 2 || tensor->count == 0)
        return KBIT_OK;
    module->codes = tensor;
    module->stem = tensor->name;
    module->stem_length = (int)length_without(tensor->name, "_blocks");
    module->meaning = CODES_E2M1;
    module->bits = 4;
    module->experts = tensor->shape[0];
    module->n = tensor->shape[0] * tensor->shape[1];
    module->k = tensor->shape[2] * MXFP4_GROUP;
    module->group = MXFP4_GROUP;
    module->block_rows = 1;
    return packed_part(module, "_scales", "U8", module->n, tensor->shape[2], &module->scales);
}
