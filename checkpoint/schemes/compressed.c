/* compressed-tensors: integers of 4 or 8 bits, FP8, MXFP4 and NVFP4. */
#include "checkpoint/schemes/packed.h"

#define SCALES_SUFFIX ".weight_scale"
#define ZEROS_SUFFIX ".weight_zero_point"
#define GROUPS_SUFFIX ".weight_g_idx"

enum { WORD_BITS = 32, NIBBLES_PER_WORD = 8, MOST_CONFIG_GROUPS = 1024 };

typedef enum { UNKNOWN, DENSE, WORDS, BYTES, MXFP4, NVFP4 } storage;

static const char *format_of_group(const json_t *settings, const json_t *group) {
    const char *format = json_text_of(settings, "format");
    return same_text(format, "mixed-precision") ? json_text_of(group, "format") : format;
}

static storage storage_of(const char *format) {
    static const struct {
        const char *format;
        storage stored_as;
    } known[] = {
        {"pack-quantized", WORDS},
        {"float-quantized", BYTES},
        {"int-quantized", BYTES},
        {"naive-quantized", BYTES},
        {"mxfp4-pack-quantized", MXFP4},
        {"nvfp4-pack-quantized", NVFP4},
        {"dense", DENSE},
    };
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (same_text(format, known[i].format))
            return known[i].stored_as;
    return UNKNOWN;
}

static double bits_of(const json_t *weights) {
    return json_number_value(json_object_get(weights, "num_bits"));
}

/* ---- Loading ---- */

static kbit_status load_zeros(const packed_module *module, packed_values *values) {
    const int64_t groups = packed_groups(module);
    uint32_t *words = NULL;
    values->zeros = malloc(module->n * groups);
    const kbit_status status =
        values->zeros ? packed_read(module, module->zeros, &words) : OUT_OF_MEMORY();
    for (int64_t row = 0; status == KBIT_OK && row < module->n; row++)
        for (int64_t group = 0; group < groups; group++)
            values->zeros[row * groups + group] =
                nibble(words[row / NIBBLES_PER_WORD * groups + group], row % NIBBLES_PER_WORD);
    free(words);
    return status;
}

/* The library sorts the inputs by these numbers and then cuts equal groups, so with unequal ones
 * the numbers would not mean what they say. A -1 stands for no order. */
static kbit_status load_group_numbers(const packed_module *module, packed_values *values) {
    TRY(packed_read(module, module->groups, &values->groups));
    const int64_t groups = packed_groups(module);
    int64_t *sizes = calloc(groups, sizeof *sizes);
    if (!sizes)
        return OUT_OF_MEMORY();
    bool is_unset = false;
    bool are_equal = true;
    for (int64_t i = 0; i < module->k; i++) {
        const int32_t group = values->groups[i];
        is_unset |= group == -1;
        are_equal &= group >= 0 && group < groups && ++sizes[group] <= module->group;
    }
    free(sizes);
    if (is_unset) {
        free(values->groups);
        values->groups = NULL;
    } else if (!are_equal) {
        return MALFORMED("%s: tensor '%s' does not put %lld inputs in each group",
                         module->model->path, module->groups->name, (long long)module->group);
    }
    return KBIT_OK;
}

static kbit_status load_words(const packed_module *module, packed_values *values) {
    TRY(module->zeros ? load_zeros(module, values) : KBIT_OK);
    TRY(module->groups ? load_group_numbers(module, values) : KBIT_OK);
    const size_t padded = module->codes->bytes / module->n;
    const size_t row_bytes = module->format == KBIT_FORMAT_INT4 ? module->k / 2 : module->k;
    if (row_bytes == padded)
        return KBIT_OK;
    TRY(packed_read(module, module->codes, &values->codes));
    for (int64_t row = 1; row < module->n; row++)
        memmove(values->codes + row * row_bytes, values->codes + row * padded, row_bytes);
    return KBIT_OK;
}

static kbit_status load_signed_bytes(const packed_module *module, packed_values *values) {
    TRY(packed_read(module, module->codes, &values->codes));
    uint8_t *codes = values->codes;
    for (int64_t i = 0, count = module->codes->count; i < count; i++)
        codes[i] ^= 0x80;
    return KBIT_OK;
}

/* ---- Reading a module's tensors by the `weights` of one config group ---- */

static kbit_status claim_float_scales(packed_module *module, const json_t *weights) {
    const char *strategy = json_text_of(weights, "strategy");
    const json_t *size = json_object_get(weights, "group_size");
    module->group = module->k;
    if (json_is_number(size) && !same_text(strategy, "channel") && !same_text(strategy, "tensor"))
        TRY(packed_set_group(module, size, false));
    module->is_asymmetric =
        module->format != KBIT_FORMAT_FP8 && json_is_false(json_object_get(weights, "symmetric"));
    if (module->is_asymmetric && module->format != KBIT_FORMAT_INT4)
        return NOT_READ(module->model, "%s", "zero points in 8 bits");
    return packed_claim_scales(module, SCALES_SUFFIX, NULL,
                               json_object_get(weights, "block_structure"));
}

static bool has_group_numbers(const packed_module *module, const json_t *weights) {
    const char *order = json_text_of(weights, "actorder");
    return module->format == KBIT_FORMAT_INT4 && packed_find(module, GROUPS_SUFFIX) &&
           (same_text(order, "group") || same_text(order, "dynamic") ||
            json_is_true(json_object_get(weights, "actorder")));
}

static kbit_status claim_words(packed_module *module, const json_t *weights) {
    const int bits = (int)bits_of(weights);
    const stored_tensor *shape;
    int64_t sizes[2];
    TRY(packed_part(module, ".weight_shape", "I64", 1, 2, &shape));
    TRY(model_read(module->model, shape, 0, sizeof sizes, sizes));
    if (sizes[0] != module->n || sizes[1] < 1 ||
        ceil_div(sizes[1], WORD_BITS / bits) != module->codes->shape[1])
        return MALFORMED("%s: tensor '%s' does not hold %lld x %lld weights of %d bits",
                         module->model->path, module->codes->name, (long long)sizes[0],
                         (long long)sizes[1], bits);
    module->format = bits == 4 ? KBIT_FORMAT_INT4 : KBIT_FORMAT_INT8_WEIGHTS;
    module->k = sizes[1];
    module->load = load_words;
    if (bits == 4 && module->k % 2)
        return NOT_READ(module->model, "an odd number of inputs, as in '%s'", module->codes->name);
    TRY(claim_float_scales(module, weights));
    module->is_act_order = has_group_numbers(module, weights);
    if (module->is_act_order)
        TRY(packed_part(module, GROUPS_SUFFIX, "I32", 1, module->k, &module->groups));
    if (!module->is_asymmetric)
        return KBIT_OK;
    if (module->block_rows > 1)
        return NOT_READ(module->model, "zero points that span rows, as in '%s'",
                        module->codes->name);
    return packed_part(module, ZEROS_SUFFIX, "I32", ceil_div(module->n, NIBBLES_PER_WORD),
                       packed_groups(module), &module->zeros);
}

static kbit_status claim_fp4(packed_module *module, const json_t *weights, bool is_nvfp4) {
    module->format = is_nvfp4 ? KBIT_FORMAT_NVFP4 : KBIT_FORMAT_MXFP4;
    module->k *= 2;
    module->divides = is_nvfp4;
    TRY(packed_set_group(module, json_object_get(weights, "group_size"), false));
    TRY(packed_part(module, SCALES_SUFFIX, is_nvfp4 ? "F8_E4M3" : "U8", module->n,
                    packed_groups(module), &module->scales));
    return is_nvfp4 ? packed_part(module, ".weight_global_scale", NULL, 1, 1, &module->factor)
                    : KBIT_OK;
}

static kbit_status claim(packed_module *module, const stored_tensor *tensor, storage stored_as,
                         const json_t *weights) {
    if (stored_as == WORDS && packed_start(module, tensor, COMPRESSED_SUFFIX, "I32"))
        return claim_words(module, weights);
    if (stored_as >= MXFP4 && packed_start(module, tensor, COMPRESSED_SUFFIX, "U8"))
        return claim_fp4(module, weights, stored_as == NVFP4);
    const bool are_integers = same_text(json_text_of(weights, "type"), "int");
    if (stored_as != BYTES ||
        !packed_start(module, tensor, WEIGHT_SUFFIX, are_integers ? "I8" : "F8_E4M3"))
        return KBIT_OK;
    module->format = are_integers ? KBIT_FORMAT_INT8_WEIGHTS : KBIT_FORMAT_FP8;
    module->load = are_integers ? load_signed_bytes : NULL;
    return claim_float_scales(module, weights);
}

static kbit_status read_as_group(packed_module *module, const stored_tensor *tensor,
                                 const json_t *settings, const json_t *group) {
    TRY(claim(module, tensor, storage_of(format_of_group(settings, group)),
              json_object_get(group, "weights")));
    if (!module->codes)
        return KBIT_OK;
    packed_skip_activations(module);
    const stored_tensor *unused = module->zeros ? NULL : packed_find(module, ZEROS_SUFFIX);
    if (!unused && !module->groups)
        unused = packed_find(module, GROUPS_SUFFIX);
    return unused ? NOT_READ(module->model, "'%s' with these settings", unused->name) : KBIT_OK;
}

/* ---- The config groups ---- */

/* A group's targets may be classes, which the files do not record. So a module is read by each
 * group that its tensors fit, and those must agree. */
static kbit_status recognise(packed_module *module, const stored_tensor *tensor,
                             const json_t *settings) {
    if (tensor->rank != 2 || tensor->dtype)
        return KBIT_OK;
    const packed_module blank = *module;
    kbit_status misfit = KBIT_OK;
    const char *name;
    json_t *group;
    json_object_foreach(json_object_get(settings, "config_groups"), name, group) {
        packed_module reading = blank;
        const kbit_status status = read_as_group(&reading, tensor, settings, group);
        TRY(is_refusal(status) ? KBIT_OK : status);
        misfit = status == KBIT_OK ? misfit : status;
        if (status != KBIT_OK || !reading.codes)
            continue;
        if (module->codes && (reading.format != module->format || reading.group != module->group ||
                              reading.block_rows != module->block_rows))
            return NOT_READ(module->model, "'%s', which fits both '%s' and another config group",
                            tensor->name, name);
        *module = reading;
    }
    return module->codes ? KBIT_OK : misfit;
}

static kbit_status check_group(const kbit_checkpoint *model, const char *format,
                               const json_t *weights) {
    const storage stored_as = storage_of(format);
    const double bits = bits_of(weights);
    if (stored_as == UNKNOWN)
        return NOT_READ(model, "the format '%s'", format);
    if ((stored_as == WORDS && bits != 4 && bits != 8) ||
        (stored_as == BYTES && bits != 8 && json_object_get(weights, "num_bits")))
        return NOT_READ(model, "num_bits %g in the format '%s'", bits, format);
    return KBIT_OK;
}

static kbit_status check(const kbit_checkpoint *model, const json_t *settings) {
    json_t *groups = json_object_get(settings, "config_groups");
    if (json_object_size(groups) == 0 || json_object_size(groups) > MOST_CONFIG_GROUPS)
        return NOT_READ(model, "%zu config_groups", json_object_size(groups));
    TRY(refuse_setting(model, settings, "transform_config", "transforms"));
    TRY(refuse_setting(model, settings, "kv_cache_scheme", "a quantized cache"));
    if (storage_of(json_text_of(settings, "format")) == DENSE)
        return NOT_READ(model, "%s", "the format 'dense'");
    const char *sparsity = json_text_of(json_object_get(settings, "sparsity_config"), "format");
    if (*sparsity && !same_text(sparsity, "dense"))
        return NOT_READ(model, "the sparse format '%s'", sparsity);
    const char *name;
    json_t *group;
    json_object_foreach(groups, name, group) {
        TRY(check_group(model, format_of_group(settings, group),
                        json_object_get(group, "weights")));
    }
    return KBIT_OK;
}

const packed_method compressed_method = {"compressed-tensors", check, recognise};
