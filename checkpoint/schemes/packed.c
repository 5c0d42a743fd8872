#include "checkpoint/schemes/packed.h"

#include <math.h>

static const struct {
    const char *method;
    packed_recogniser *recognise;
} formats[] = {
    {"fp8", recognise_block_fp8}, {"compressed-tensors", recognise_compressed},
    {"mxfp4", recognise_mxfp4},   {"modelopt", recognise_modelopt},
    {"gptq", recognise_gptq},     {"awq", recognise_awq},
};

kbit_status packed_recogniser_for(const kbit_checkpoint *model, packed_recogniser **recognise) {
    const char *method = model_quant_method(model);
    *recognise = NULL;
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (same_text(method, formats[i].method))
            *recognise = formats[i].recognise;
    if (*recognise || !*method || same_text(method, "bitsandbytes"))
        return KBIT_OK;
    return FAIL(KBIT_ERROR_UNSUPPORTED,
                "%s is already quantized with '%s', which kbit does not read. Start from the "
                "original model",
                model->path, method);
}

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

kbit_status refuse_stray_parts(const kbit_checkpoint *model) {
    for (size_t i = 0; model->config && i < model->tensor_count; i++) {
        const stored_tensor *tensor = &model->tensors[i];
        if (is_packed_part(tensor) ||
            (starts_with(tensor->type, "F8_") && *model_quant_method(model)))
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

bool packed_start(packed_module *module, const stored_tensor *tensor, const char *suffix,
                  const char *type) {
    if (!ends_with(tensor->name, suffix) || !same_text(tensor->type, type) || tensor->rank != 2 ||
        tensor->count == 0)
        return false;
    module->codes = tensor;
    module->stem = tensor->name;
    module->stem_length = (int)length_without(tensor->name, suffix);
    module->block_rows = 1;
    return true;
}

const stored_tensor *packed_optional_part(const packed_module *module, const char *suffix) {
    const stored_tensor *part =
        model_tensor_beside(module->model, module->stem, module->stem_length, suffix);
    if (part)
        module->claimed[part - module->model->tensors] = true;
    return part;
}

kbit_status packed_part(const packed_module *module, const char *suffix, const char *type,
                        int64_t rows, int64_t columns, const stored_tensor **part) {
    const stored_tensor *found = *part = packed_optional_part(module, suffix);
    if (!found)
        return MALFORMED("%s: tensor '%s' lacks its '%.*s%s'", module->model->path,
                         module->codes->name, module->stem_length, module->stem, suffix);
    if (type ? !same_text(found->type, type) : !found->dtype)
        return NOT_READ(module, "%s in '%s'", found->type, found->name);
    const bool is_vector = rows == 1 || columns == 1;
    if (found->count == rows * columns && (is_vector || found->shape[found->rank - 1] == columns))
        return KBIT_OK;
    return MALFORMED("%s: tensor '%s' should be %lld x %lld, by " CONFIG_NAME " and the codes",
                     module->model->path, found->name, (long long)rows, (long long)columns);
}

int64_t packed_size_from(const json_t *value) {
    const double size = json_number_value(value);
    return size >= 1 && size <= INT32_MAX && size == floor(size) ? (int64_t)size : 0;
}

kbit_status packed_set_group(packed_module *module, const json_t *size) {
    module->group = packed_size_from(size);
    if (module->group && module->k % module->group == 0)
        return KBIT_OK;
    return NOT_READ(module, "group_size %g, which does not divide the %lld inputs of '%s'",
                    json_number_value(size), (long long)module->k, module->codes->name);
}

kbit_status packed_read(const packed_module *module, const stored_tensor *part, void *bytes) {
    void *buffer = malloc(part->bytes);
    memcpy(bytes, &buffer, sizeof buffer);
    return buffer ? model_read(module->model, part, 0, part->bytes, buffer) : OUT_OF_MEMORY();
}

static float e4m3_value(int code) {
    const int exponent = code >> 3 & 15;
    const int mantissa = code & 7;
    const float size = exponent == 15 && mantissa == 7 ? NAN
                       : exponent ? ldexpf((float)(8 + mantissa), exponent - 10)
                                  : ldexpf((float)mantissa, -9);
    return code & 128 ? -size : size;
}

static float e2m1_value(int code) {
    static const float sizes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    return code & 8 ? -sizes[code & 7] : sizes[code & 7];
}

static float e8m0_value(int code) {
    return code == UINT8_MAX ? NAN : ldexpf(1, code - 127);
}

static kbit_status load_scales(const packed_module *module, float *scales) {
    const stored_tensor *part = module->scales;
    if (part->dtype)
        return model_read_values(module->model, part, 0, part->count, KBIT_F32, scales);
    /* The bytes wait at the end of the floats that they become. */
    uint8_t *bytes = (uint8_t *)(scales + part->count) - part->count;
    TRY(model_read(module->model, part, 0, part->bytes, bytes));
    float factor = 1;
    if (module->factor)
        TRY(model_read_values(module->model, module->factor, 0, 1, KBIT_F32, &factor));
    const bool are_powers = same_text(part->type, "U8");
    for (int64_t i = 0; i < part->count; i++) {
        const float scale = are_powers ? e8m0_value(bytes[i]) : e4m3_value(bytes[i]);
        scales[i] = module->divides ? scale / factor : scale * factor;
    }
    return KBIT_OK;
}

kbit_status packed_load(const packed_module *module, packed_values *values) {
    *values = (packed_values){.scales = malloc(module->scales->count * sizeof(float))};
    if (!values->scales)
        return OUT_OF_MEMORY();
    for (int code = 0; code < (int)COUNT_OF(values->table); code++)
        values->table[code] = module->meaning == CODES_E4M3   ? e4m3_value(code)
                              : module->meaning == CODES_E2M1 ? e2m1_value(code)
                                                              : (float)code;
    TRY(load_scales(module, values->scales));
    return module->load ? module->load(module, values)
                        : packed_read(module, module->codes, &values->codes);
}

void packed_values_free(packed_values *values) {
    free(values->codes);
    free(values->scales);
    free(values->zeros);
    free(values->groups);
    *values = (packed_values){0};
}

void packed_decode(const packed_module *module, const packed_values *values, int64_t row,
                   int64_t first, int64_t count, float *dst, int64_t stride) {
    const bool are_bytes = module->bits == 8;
    const uint8_t *codes = values->codes + row * (are_bytes ? module->k : module->k / 2);
    const int64_t row_start = row / module->block_rows * ceil_div(module->k, module->group);
    for (int64_t k = first, end; k < first + count; k = end) {
        const int64_t group = values->groups ? values->groups[k] : k / module->group;
        end = values->groups ? k + 1 : (int64_t)smaller((group + 1) * module->group, first + count);
        const float scale = values->scales[row_start + group];
        const float zero = (float)(values->zeros ? values->zeros[row_start + group] : module->zero);
        for (int64_t i = k; i < end; i++) {
            const int code = are_bytes ? codes[i] : codes[i >> 1] >> (i & 1) * 4 & 15;
            dst[(i - first) * stride] = (values->table[code] - zero) * scale;
        }
    }
}
