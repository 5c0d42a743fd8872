/* E4M3 weights with a scale for each block, each output or each matrix. */
#include "checkpoint/model/expert_matrices.h"
#include "checkpoint/schemes/packed.h"

#define CODE_TYPE "F8_E4M3"

static kbit_status claim_scales(packed_module *module, const char *suffix, const json_t *settings) {
    module->format = KBIT_FORMAT_FP8;
    const stored_tensor *scales = packed_find(module, suffix);
    /* The reader of safetensors does not know this type, so has not checked its size. */
    const bool are_powers =
        scales && same_text(scales->type, "F8_E8M0") && scales->bytes == (uint64_t)scales->count;
    return packed_claim_scales(module, suffix, are_powers ? scales->type : NULL,
                               json_object_get(settings, "weight_block_size"));
}

/* Despite its name, a scale_inv multiplies. */
static const char *scales_suffix(const packed_module *module) {
    static const char *const others[] = {".weight_scale", ".scale"};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (packed_find(module, others[i]))
            return others[i];
    return ".weight_scale_inv";
}

static void transpose_each(void *dst, const void *src, int64_t count, int64_t rows, int64_t columns,
                           size_t size) {
    const size_t bytes = rows * columns * size;
    for (int64_t i = 0; i < count; i++)
        transpose_window((char *)dst + i * bytes, rows, (const char *)src + i * bytes, columns,
                         rows, columns, size);
}

static kbit_status load_transposed(const packed_module *module, packed_values *values) {
    const stored_tensor *scales = module->scales;
    void *stored_scales = values->scales, *stored_codes;
    values->scales = malloc(scales->bytes);
    values->codes = malloc(module->codes->bytes);
    kbit_status status = packed_read(module, module->codes, &stored_codes);
    if (status == KBIT_OK && !(values->scales && values->codes))
        status = OUT_OF_MEMORY();
    if (status == KBIT_OK) {
        transpose_each(values->codes, stored_codes, module->experts, module->k,
                       packed_height(module), 1);
        transpose_each(values->scales, stored_scales, module->experts, packed_groups(module),
                       packed_scale_rows(module) / module->experts, scales->bytes / scales->count);
    }
    free(stored_codes);
    free(stored_scales);
    return status;
}

static kbit_status recognise_stack(packed_module *module, const stored_tensor *tensor,
                                   const json_t *settings) {
    if (!same_text(tensor->type, CODE_TYPE) ||
        !find_stack_layout(module->model, tensor, &module->is_transposed))
        return KBIT_OK;
    module->codes = tensor;
    module->codes_suffix = "";
    module->experts = tensor->shape[0];
    module->n = tensor->shape[0] * tensor->shape[1];
    module->k = module->group = tensor->shape[2];
    packed_optional_part(module, "_activation_scale");
    TRY(claim_scales(module, "_scale_inv", settings));
    if (!module->is_transposed)
        return KBIT_OK;
    const int64_t stored_group = module->group;
    module->n = tensor->shape[0] * tensor->shape[2];
    module->k = tensor->shape[1];
    module->group = module->block_rows;
    module->block_rows = stored_group;
    module->load = load_transposed;
    return KBIT_OK;
}

static kbit_status recognise(packed_module *module, const stored_tensor *tensor,
                             const json_t *settings) {
    if (!packed_start(module, tensor, WEIGHT_SUFFIX, CODE_TYPE))
        return recognise_stack(module, tensor, settings);
    packed_skip_activations(module);
    return claim_scales(module, scales_suffix(module), settings);
}

const packed_method fp8_method = {"fp8", NULL, recognise};
