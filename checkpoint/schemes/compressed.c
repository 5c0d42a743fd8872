/* compressed-tensors: integers of 4 or 8 bits, FP8, MXFP4 and NVFP4, with one scheme for all. */
#include "checkpoint/schemes/packed.h"

#define CODES_SUFFIX ".weight_packed"
#define SCALES_SUFFIX ".weight_scale"

static kbit_status load_with_zeros(const packed_module *module, packed_values *values) {
    TRY(packed_read(module, module->codes, &values->codes));
    const int64_t groups = module->k / module->group;
    const int per_word = 32 / module->bits;
    uint32_t *words = NULL;
    values->zeros = malloc(module->n * groups);
    const kbit_status status =
        values->zeros ? packed_read(module, module->zeros, &words) : OUT_OF_MEMORY();
    for (int64_t row = 0; status == KBIT_OK && row < module->n; row++)
        for (int64_t group = 0; group < groups; group++)
            values->zeros[row * groups + group] =
                words[row / per_word * groups + group] >> row % per_word * module->bits &
                ((1 << module->bits) - 1);
    free(words);
    return status;
}

static kbit_status claim_integers(packed_module *module, const json_t *weights) {
    const double bits = json_number_value(json_object_get(weights, "num_bits"));
    if (bits != 4 && bits != 8)
        return NOT_READ(module, "num_bits %g", bits);
    module->bits = (int)bits;
    module->zero = 1 << (module->bits - 1);
    module->n = module->codes->shape[0];
    module->k = module->group = module->codes->shape[1] * (32 / module->bits);
    const stored_tensor *shape;
    int64_t sizes[2];
    TRY(packed_part(module, ".weight_shape", "I64", 1, 2, &shape));
    TRY(model_read(module->model, shape, 0, sizeof sizes, sizes));
    if (sizes[0] != module->n || sizes[1] != module->k)
        return NOT_READ(module, "rows that end within a word, as in '%s'", module->codes->name);
    if (!same_text(json_text_of(weights, "strategy"), "channel"))
        TRY(packed_set_group(module, json_object_get(weights, "group_size")));
    const int64_t groups = module->k / module->group;
    TRY(packed_part(module, SCALES_SUFFIX, NULL, module->n, groups, &module->scales));
    if (!json_is_false(json_object_get(weights, "symmetric")))
        return KBIT_OK;
    if (module->bits != 4)
        return NOT_READ(module, "%s", "zero points in 8 bits");
    module->load = load_with_zeros;
    return packed_part(module, ".weight_zero_point", "I32", ceil_div(module->n, 32 / module->bits),
                       groups, &module->zeros);
}

static kbit_status claim_fp4(packed_module *module, const json_t *weights, bool is_nvfp4) {
    module->meaning = CODES_E2M1;
    module->bits = 4;
    module->n = module->codes->shape[0];
    module->k = module->codes->shape[1] * 2;
    TRY(packed_set_group(module, json_object_get(weights, "group_size")));
    TRY(packed_part(module, SCALES_SUFFIX, is_nvfp4 ? "F8_E4M3" : "U8", module->n,
                    module->k / module->group, &module->scales));
    module->divides = is_nvfp4;
    packed_optional_part(module, ".input_global_scale");
    return is_nvfp4 ? packed_part(module, ".weight_global_scale", NULL, 1, 1, &module->factor)
                    : KBIT_OK;
}

static kbit_status check_settings(const packed_module *module, const json_t *settings) {
    const size_t groups = json_object_size(json_object_get(settings, "config_groups"));
    if (groups != 1)
        return NOT_READ(module, "%zu config_groups", groups);
    if (json_object_size(json_object_get(settings, "transform_config")))
        return NOT_READ(module, "%s", "a transform_config");
    const char *sparsity = json_text_of(json_object_get(settings, "sparsity_config"), "format");
    return !*sparsity || same_text(sparsity, "dense")
               ? KBIT_OK
               : NOT_READ(module, "the sparse format '%s'", sparsity);
}

kbit_status recognise_compressed(packed_module *module, const stored_tensor *tensor,
                                 const json_t *settings) {
    TRY(check_settings(module, settings));
    const json_t *group =
        json_object_iter_value(json_object_iter(json_object_get(settings, "config_groups")));
    const json_t *weights = json_object_get(group, "weights");
    const char *format = json_text_of(settings, "format");
    if (same_text(format, "float-quantized"))
        return packed_start(module, tensor, WEIGHT_SUFFIX, "F8_E4M3")
                   ? fp8_claim_scales(module, SCALES_SUFFIX,
                                      json_object_get(weights, "block_structure"))
                   : KBIT_OK;
    if (same_text(format, "pack-quantized"))
        return packed_start(module, tensor, CODES_SUFFIX, "I32") ? claim_integers(module, weights)
                                                                 : KBIT_OK;
    const bool is_nvfp4 = same_text(format, "nvfp4-pack-quantized");
    if (!is_nvfp4 && !same_text(format, "mxfp4-pack-quantized"))
        return NOT_READ(module, "the format '%s'", format);
    return packed_start(module, tensor, CODES_SUFFIX, "U8") ? claim_fp4(module, weights, is_nvfp4)
                                                            : KBIT_OK;
}
