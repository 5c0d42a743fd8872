/* GPTQ and AWQ in 4 bits. Both store everything with the outputs along the last axis, so it is
 * transposed as it is loaded. */
#include <strings.h>

#include "checkpoint/model/derived.h"
#include "checkpoint/schemes/packed.h"

enum { PER_WORD = 8 };

/* GPTQ's first version stores each whole word of zeros less this, with borrows between them. */
static const uint32_t GPTQ_ZEROS_OFFSET = 0x11111111;

/* Which nibble of a word holds each of its eight outputs. */
static const int gptq_order[PER_WORD] = {0, 1, 2, 3, 4, 5, 6, 7};
static const int awq_order[PER_WORD] = {0, 4, 1, 5, 2, 6, 3, 7};

static kbit_status transpose_groups(const packed_module *module, packed_values *values,
                                    const int *order, uint32_t offset) {
    const int64_t n = module->n;
    const int64_t groups = packed_groups(module);
    void *stored = values->scales;
    uint32_t *words = NULL;
    values->scales = malloc(module->scales->bytes);
    values->zeros = malloc(n * groups);
    const kbit_status status = values->scales && values->zeros
                                   ? packed_read(module, module->zeros, &words)
                                   : OUT_OF_MEMORY();
    if (status == KBIT_OK)
        transpose_window(values->scales, groups, stored, n, groups, n,
                         kbit_dtype_size(module->scales->dtype));
    for (int64_t row = 0; status == KBIT_OK && row < n; row++)
        for (int64_t group = 0; group < groups; group++)
            values->zeros[row * groups + group] =
                nibble(words[(group * n + row) / PER_WORD] + offset, order[row % PER_WORD]);
    free(words);
    free(stored);
    return status;
}

static kbit_status transpose_words(const packed_module *module, packed_values *values) {
    const int64_t *shape = module->codes->shape;
    void *stored = NULL;
    values->codes = malloc(module->codes->bytes);
    const kbit_status status =
        values->codes ? packed_read(module, module->codes, &stored) : OUT_OF_MEMORY();
    if (status == KBIT_OK) /* a word moves as a float does */
        transpose_window(values->codes, shape[0], stored, shape[1], shape[0], shape[1],
                         sizeof(uint32_t));
    free(stored);
    return status;
}

static kbit_status load_gptq(const packed_module *module, packed_values *values, uint32_t offset) {
    TRY(transpose_groups(module, values, gptq_order, offset));
    TRY(packed_read(module, module->groups, &values->groups));
    return transpose_words(module, values);
}

static kbit_status load_gptq_v1(const packed_module *module, packed_values *values) {
    return load_gptq(module, values, GPTQ_ZEROS_OFFSET);
}

static kbit_status load_gptq_v2(const packed_module *module, packed_values *values) {
    return load_gptq(module, values, 0);
}

/* Once transposed, each run of k words holds eight outputs, and becomes their rows. */
static kbit_status load_awq(const packed_module *module, packed_values *values) {
    TRY(transpose_groups(module, values, awq_order, 0));
    TRY(transpose_words(module, values));
    const int64_t row_bytes = module->k / 2;
    uint32_t *words = malloc(module->k * sizeof *words);
    if (!words)
        return OUT_OF_MEMORY();
    for (int64_t row = 0; row < module->n; row++) {
        uint8_t *codes = values->codes + row * row_bytes;
        const int place = awq_order[row % PER_WORD];
        if (row % PER_WORD == 0)
            memcpy(words, codes, module->k * sizeof *words);
        for (int64_t i = 0; i < row_bytes; i++)
            codes[i] = nibble(words[2 * i], place) | nibble(words[2 * i + 1], place) << 4;
    }
    free(words);
    return KBIT_OK;
}

/* Two keys may name the layout. Each must be absent, or name the one that is covered. */
static kbit_status check_settings(const kbit_checkpoint *model, const json_t *settings,
                                  const char *key, const char *covered) {
    const double bits = json_number_value(json_object_get(settings, "bits"));
    if (bits != 4)
        return NOT_READ(model, "bits %g", bits);
    const char *layout = json_text_of(settings, key);
    const char *other = json_text_of(settings, "format");
    if (*layout && strcasecmp(layout, covered) != 0)
        return NOT_READ(model, "%s '%s'", key, layout);
    if (*other && strcasecmp(other, covered) != 0)
        return *layout ? NOT_READ(model, "format '%s' beside %s '%s'", other, key, layout)
                       : NOT_READ(model, "format '%s'", other);
    return refuse_setting(model, settings, "rotation", "a transform of the inputs");
}

static bool is_version2(const json_t *settings) {
    const char *layout = json_text_of(settings, "checkpoint_format");
    return strcasecmp(*layout ? layout : json_text_of(settings, "format"), "gptq_v2") == 0;
}

static kbit_status check_gptq(const kbit_checkpoint *model, const json_t *settings) {
    TRY(refuse_setting(model, settings, "is_marlin_format", "Marlin's layout"));
    return check_settings(model, settings, "checkpoint_format",
                          is_version2(settings) ? "gptq_v2" : "gptq");
}

static kbit_status check_awq(const kbit_checkpoint *model, const json_t *settings) {
    TRY(check_settings(model, settings, "version", "gemm"));
    if (json_is_false(json_object_get(settings, "zero_point")))
        return NOT_READ(model, "%s", "zero_point false");
    return same_text(json_text_of(settings, "backend"), "llm-awq")
               ? NOT_READ(model, "%s", "backend 'llm-awq'")
               : KBIT_OK;
}

static kbit_status claim_groups(packed_module *module, const json_t *settings, bool may_be_short) {
    module->format = KBIT_FORMAT_INT4;
    if (module->n % PER_WORD || module->k % 2)
        return NOT_READ(module->model, "the shape of '%s'", module->codes->name);
    TRY(packed_set_group(module, json_object_get(settings, "group_size"), may_be_short));
    const int64_t groups = packed_groups(module);
    TRY(packed_part(module, ".scales", NULL, groups, module->n, &module->scales));
    return packed_part(module, ".qzeros", "I32", groups, module->n / PER_WORD, &module->zeros);
}

static kbit_status recognise_gptq(packed_module *module, const stored_tensor *tensor,
                                  const json_t *settings) {
    if (!packed_start(module, tensor, QWEIGHT_SUFFIX, "I32"))
        return KBIT_OK;
    module->n = tensor->shape[1];
    module->k = tensor->shape[0] * PER_WORD;
    module->load = is_version2(settings) ? load_gptq_v2 : load_gptq_v1;
    TRY(claim_groups(module, settings, true));
    module->is_asymmetric = json_is_false(json_object_get(settings, "sym"));
    module->is_act_order =
        json_is_true(json_object_get(settings, "desc_act")) && packed_groups(module) > 1;
    return packed_part(module, ".g_idx", "I32", 1, module->k, &module->groups);
}

static kbit_status recognise_awq(packed_module *module, const stored_tensor *tensor,
                                 const json_t *settings) {
    if (!packed_start(module, tensor, QWEIGHT_SUFFIX, "I32"))
        return KBIT_OK;
    module->n = tensor->shape[1] * PER_WORD;
    module->k = tensor->shape[0];
    module->load = load_awq;
    module->is_asymmetric = true;
    return claim_groups(module, settings, false);
}

const packed_method gptq_method = {"gptq", check_gptq, recognise_gptq};
const packed_method awq_method = {"awq", check_awq, recognise_awq};
