/* What the packed methods share: finding and checking a module's tensors. */
#include <math.h>

#include "checkpoint/schemes/packed.h"

kbit_status refuse_setting(const kbit_checkpoint *model, const json_t *settings, const char *key,
                           const char *what) {
    const json_t *value = json_object_get(settings, key);
    const bool is_set = json_is_true(value) || json_object_size(value) || json_array_size(value) ||
                        json_string_length(value);
    return is_set ? NOT_READ(model, "%s (%s)", what, key) : KBIT_OK;
}

bool packed_start(packed_module *module, const stored_tensor *tensor, const char *suffix,
                  const char *type) {
    if (!ends_with(tensor->name, suffix) || !same_text(tensor->type, type) || tensor->rank != 2 ||
        tensor->count == 0)
        return false;
    module->codes = tensor;
    module->codes_suffix = suffix;
    module->n = tensor->shape[0];
    module->k = module->group = tensor->shape[1];
    return true;
}

static int name_length(const packed_module *module) {
    return (int)length_without(module->codes->name, module->codes_suffix);
}

const stored_tensor *packed_find(const packed_module *module, const char *suffix) {
    return model_tensor_beside(module->model, module->codes->name, name_length(module), suffix);
}

const stored_tensor *packed_optional_part(packed_module *module, const char *suffix) {
    const stored_tensor *part = packed_find(module, suffix);
    if (part && module->part_count < MOST_PACKED_PARTS)
        module->parts[module->part_count++] = part;
    return part;
}

kbit_status packed_part(packed_module *module, const char *suffix, const char *type, int64_t rows,
                        int64_t columns, const stored_tensor **part) {
    const stored_tensor *found = *part = packed_optional_part(module, suffix);
    if (!found)
        return MALFORMED("%s: tensor '%s' lacks its '%.*s%s'", module->model->path,
                         module->codes->name, name_length(module), module->codes->name, suffix);
    if (type ? !same_text(found->type, type) : !found->dtype)
        return NOT_READ(module->model, "%s in '%s'", found->type, found->name);
    const bool is_vector = rows == 1 || columns == 1;
    if (found->count == rows * columns && (is_vector || found->shape[found->rank - 1] == columns))
        return KBIT_OK;
    return MALFORMED("%s: tensor '%s' should be %lld x %lld, by " CONFIG_NAME " and the codes",
                     module->model->path, found->name, (long long)rows, (long long)columns);
}

void packed_skip_activations(packed_module *module) {
    static const char *const suffixes[] = {".input_scale",        ".input_zero_point",
                                           ".input_global_scale", ".activation_scale",
                                           ".output_scale",       ".output_zero_point"};
    for (size_t i = 0; i < COUNT_OF(suffixes); i++)
        packed_optional_part(module, suffixes[i]);
}

/* A positive whole number, or 0. */
static int64_t size_from(const json_t *value) {
    const double size = json_number_value(value);
    return size >= 1 && size <= INT32_MAX && size == floor(size) ? (int64_t)size : 0;
}

kbit_status packed_set_group(packed_module *module, const json_t *size, bool may_be_short) {
    const int64_t group = json_number_value(size) == -1 ? module->k : size_from(size);
    if (!group || (module->k % group && !may_be_short))
        return NOT_READ(module->model,
                        "group_size %g, which does not divide the %lld inputs of '%s'",
                        json_number_value(size), (long long)module->k, module->codes->name);
    module->group = (int64_t)smaller(group, module->k);
    return KBIT_OK;
}

kbit_status packed_claim_scales(packed_module *module, const char *suffix, const char *type,
                                const json_t *block) {
    const stored_tensor *scales = packed_find(module, suffix);
    if (json_is_array(block)) {
        module->block_rows =
            (int64_t)smaller(size_from(json_array_get(block, 0)), packed_height(module));
        module->group = (int64_t)smaller(size_from(json_array_get(block, 1)), module->k);
        if (json_array_size(block) != 2 || !module->block_rows || !module->group)
            return NOT_READ(module->model, "%s", "a block size that is not two positive numbers");
    } else if (scales && scales->count == packed_matrices(module) && module->group == module->k) {
        module->block_rows = packed_height(module);
    }
    return packed_part(module, suffix, type, packed_scale_rows(module), packed_groups(module),
                       &module->scales);
}

kbit_status packed_read(const packed_module *module, const stored_tensor *part, void *bytes) {
    void *buffer = malloc(part->bytes);
    memcpy(bytes, &buffer, sizeof buffer);
    return buffer ? model_read(module->model, part, 0, part->bytes, buffer) : OUT_OF_MEMORY();
}
