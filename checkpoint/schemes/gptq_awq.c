/* GPTQ and AWQ in 4 bits. Both store everything with the outputs along the last axis, so it is
 * transposed as it is loaded. */
#include <strings.h>

#include "checkpoint/schemes/packed.h"

enum { PER_WORD = 8 };

/* GPTQ's first version stores each whole word of zeros less this, with borrows between them. */
static const uint32_t GPTQ_ZEROS_OFFSET = 0x11111111;

/* Which nibble of a word holds each of its eight outputs. */
static const int gptq_order[PER_WORD] = {0, 1, 2, 3, 4, 5, 6, 7};
static const int awq_order[PER_WORD] = {0, 4, 1, 5, 2, 6, 3, 7};

static uint8_t nibble(uint32_t word, int place) {
    return word >> 4 * place & 15;
}

static kbit_status transpose_groups(const packed_module *module, packed_values *values,
                                    const int *order, uint32_t offset) {
    const int64_t n = module->n;
    const int64_t groups = module->k / module->group;
    float *stored = values->scales;
    uint32_t *words = NULL;
    values->scales = malloc(n * groups * sizeof(float));
    values->zeros = malloc(n * groups);
    const kbit_status status = values->scales && values->zeros
                                   ? packed_read(module, module->zeros, &words)
                                   : OUT_OF_MEMORY();
    for (int64_t row = 0; status == KBIT_OK && row < n; row++)
        for (int64_t group = 0; group < groups; group++) {
            values->scales[row * groups + group] = stored[group * n + row];
            values->zeros[row * groups + group] =
                nibble(words[(group * n + row) / PER_WORD] + offset, order[row % PER_WORD]);
        }
    free(words);
    free(stored);
    return status;
}

static kbit_status load_group_numbers(const packed_module *module, packed_values *values) {
    TRY(packed_read(module, module->groups, &values->groups));
    for (int64_t i = 0; i < module->k; i++)
        if (values->groups[i] < 0 || values->groups[i] >= module->k / module->group)
            return MALFORMED("%s: tensor '%s' names group %d, which does not exist",
                             module->model->path, module->groups->name, values->groups[i]);
    return KBIT_OK;
}

static kbit_status load_gptq(const packed_module *module, packed_values *values) {
    TRY(transpose_groups(module, values, gptq_order, GPTQ_ZEROS_OFFSET));
    TRY(load_group_numbers(module, values));
    const int64_t words_per_row = module->k / PER_WORD;
    uint32_t *words = NULL;
    values->codes = malloc(module->codes->bytes);
    const kbit_status status =
        values->codes ? packed_read(module, module->codes, &words) : OUT_OF_MEMORY();
    for (int64_t row = 0; status == KBIT_OK && row < module->n; row++)
        for (int64_t word = 0; word < words_per_row; word++)
            memcpy(values->codes + (row * words_per_row + word) * sizeof *words,
                   &words[word * module->n + row], sizeof *words);
    free(words);
    return status;
}

static kbit_status load_awq(const packed_module *module, packed_values *values) {
    TRY(transpose_groups(module, values, awq_order, 0));
    const int64_t words_per_input = module->n / PER_WORD;
    uint32_t *words = NULL;
    values->codes = malloc(module->codes->bytes);
    const kbit_status status =
        values->codes ? packed_read(module, module->codes, &words) : OUT_OF_MEMORY();
    for (int64_t row = 0; status == KBIT_OK && row < module->n; row++) {
        const uint32_t *column = words + row / PER_WORD;
        const int place = awq_order[row % PER_WORD];
        for (int64_t k = 0; k < module->k; k += 2)
            values->codes[(row * module->k + k) / 2] =
                nibble(column[k * words_per_input], place) |
                nibble(column[(k + 1) * words_per_input], place) << 4;
    }
    free(words);
    return status;
}

static kbit_status check_variant(const packed_module *module, const json_t *settings,
                                 const char *key, const char *covered) {
    const double bits = json_number_value(json_object_get(settings, "bits"));
    if (bits != 4)
        return NOT_READ(module, "bits %g", bits);
    const char *variant = json_text_of(settings, key);
    return !*variant || strcasecmp(variant, covered) == 0
               ? KBIT_OK
               : NOT_READ(module, "%s '%s'", key, variant);
}

static kbit_status claim_groups(packed_module *module, const json_t *settings) {
    module->bits = 4;
    if (module->n % PER_WORD || module->k % 2)
        return NOT_READ(module, "the shape of '%s'", module->codes->name);
    TRY(packed_set_group(module, json_object_get(settings, "group_size")));
    const int64_t groups = module->k / module->group;
    TRY(packed_part(module, ".scales", NULL, groups, module->n, &module->scales));
    return packed_part(module, ".qzeros", "I32", groups, module->n / PER_WORD, &module->zeros);
}

kbit_status recognise_gptq(packed_module *module, const stored_tensor *tensor,
                           const json_t *settings) {
    TRY(check_variant(module, settings, "checkpoint_format", "gptq"));
    TRY(check_variant(module, settings, "format", "gptq"));
    if (!packed_start(module, tensor, ".qweight", "I32"))
        return KBIT_OK;
    module->n = tensor->shape[1];
    module->k = tensor->shape[0] * PER_WORD;
    module->load = load_gptq;
    TRY(claim_groups(module, settings));
    return packed_part(module, ".g_idx", "I32", 1, module->k, &module->groups);
}

kbit_status recognise_awq(packed_module *module, const stored_tensor *tensor,
                          const json_t *settings) {
    TRY(check_variant(module, settings, "version", "gemm"));
    TRY(check_variant(module, settings, "format", "gemm"));
    if (json_is_false(json_object_get(settings, "zero_point")))
        return NOT_READ(module, "%s", "zero_point false");
    if (same_text(json_text_of(settings, "backend"), "llm-awq"))
        return NOT_READ(module, "%s", "backend 'llm-awq'");
    if (!packed_start(module, tensor, ".qweight", "I32"))
        return KBIT_OK;
    module->n = tensor->shape[1] * PER_WORD;
    module->k = tensor->shape[0];
    module->load = load_awq;
    return claim_groups(module, settings);
}
