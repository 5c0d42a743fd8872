/* E4M3 weights with a scale for each block, each output or each module. */
#include "checkpoint/schemes/packed.h"

kbit_status fp8_claim_scales(packed_module *module, const char *suffix, const json_t *block) {
    module->meaning = CODES_E4M3;
    module->bits = 8;
    module->n = module->codes->shape[0];
    module->k = module->group = module->codes->shape[1];
    const stored_tensor *scales = packed_optional_part(module, suffix);
    if (json_is_array(block)) {
        module->block_rows = packed_size_from(json_array_get(block, 0));
        module->group = packed_size_from(json_array_get(block, 1));
        if (json_array_size(block) != 2 || !module->block_rows || !module->group)
            return NOT_READ(module, "%s", "a block size that is not two positive numbers");
    } else if (scales && scales->count == 1) {
        module->block_rows = module->n;
    }
    /* These serve only to quantize activations. */
    packed_optional_part(module, ".input_scale");
    packed_optional_part(module, ".activation_scale");
    return packed_part(module, suffix, NULL, ceil_div(module->n, module->block_rows),
                       ceil_div(module->k, module->group), &module->scales);
}

/* Despite its name, weight_scale_inv multiplies. */
kbit_status recognise_block_fp8(packed_module *module, const stored_tensor *tensor,
                                const json_t *settings) {
    if (!packed_start(module, tensor, WEIGHT_SUFFIX, "F8_E4M3"))
        return KBIT_OK;
    const bool is_plain =
        model_tensor_beside(module->model, tensor->name, strlen(tensor->name), "_scale");
    return fp8_claim_scales(module, is_plain ? ".weight_scale" : ".weight_scale_inv",
                            json_object_get(settings, "weight_block_size"));
}
