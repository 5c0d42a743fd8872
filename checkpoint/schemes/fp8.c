/* E4M3 weights with a scale for each block, each output or each module. */
#include "checkpoint/schemes/packed.h"

static kbit_status recognise(packed_module *module, const stored_tensor *tensor,
                             const json_t *settings) {
    if (!packed_start(module, tensor, WEIGHT_SUFFIX, "F8_E4M3"))
        return KBIT_OK;
    module->format = KBIT_FORMAT_FP8;
    packed_skip_activations(module);
    /* Despite its name, weight_scale_inv multiplies. */
    const char *suffix =
        packed_find(module, ".weight_scale") ? ".weight_scale" : ".weight_scale_inv";
    const stored_tensor *scales = packed_find(module, suffix);
    /* The reader of safetensors does not know this type, so has not checked its size. */
    const bool are_powers =
        scales && same_text(scales->type, "F8_E8M0") && scales->bytes == (uint64_t)scales->count;
    return packed_claim_scales(module, suffix, are_powers ? scales->type : NULL,
                               json_object_get(settings, "weight_block_size"));
}

const packed_method fp8_method = {"fp8", NULL, recognise};
