#include "checkpoint/schemes/modules.h"

#include "checkpoint/schemes/bnb4.h"
#include "checkpoint/schemes/bnb8.h"
#include "checkpoint/schemes/flat_stack.h"

static const scheme *const schemes[] = {&bnb4_scheme, &bnb8_scheme, &flat_stack_scheme};

/* What config.json says, or else the type of the largest tensor that is no scale. */
static kbit_dtype model_dtype(const kbit_checkpoint *model) {
    kbit_dtype dtype = dtype_from_torch_name(json_text_of(model->config, "dtype"));
    if (!dtype)
        dtype = dtype_from_torch_name(json_text_of(model->config, "torch_dtype"));
    if (dtype)
        return dtype;
    int64_t largest = 0;
    for (size_t i = 0; i < model->tensor_count; i++) {
        const stored_tensor *tensor = &model->tensors[i];
        if (tensor->dtype && tensor->count > largest &&
            !ends_with(tensor->name, INT8_ABSMAX_SUFFIX)) {
            largest = tensor->count;
            dtype = tensor->dtype;
        }
    }
    return dtype ? dtype : KBIT_F32;
}

static bool is_part_name(const char *name) {
    for (size_t i = 0; i < COUNT_OF(schemes); i++)
        if (schemes[i]->is_part_name(name))
            return true;
    return false;
}

kbit_status model_find_modules(kbit_checkpoint *model) {
    model->dtype = model_dtype(model);
    for (size_t i = 0; i < model->tensor_count; i++)
        for (size_t j = 0; j < COUNT_OF(schemes); j++)
            TRY(schemes[j]->recognise(model, &model->tensors[i]));
    for (size_t i = 0; i < model->tensor_count; i++)
        if (model->tensors[i].module < 0 && is_part_name(model->tensors[i].name))
            return MALFORMED("%s: tensor '%s' is part of a quantized module whose other tensors "
                             "are missing%s",
                             model->path, model->tensors[i].name,
                             model->is_folder ? "" : "; if this is a shard, give its folder");
    return KBIT_OK;
}

int64_t kbit_checkpoint_find_module(const kbit_checkpoint *checkpoint, const char *name) {
    if (!checkpoint || !name || strlen(name) > MAX_NAME_BYTES)
        return not_found("module", name, "");
    const stored_tensor *codes = model_tensor_beside(checkpoint, name, strlen(name), WEIGHT_SUFFIX);
    if (!codes)
        codes = model_tensor(checkpoint, name);
    if (!codes)
        codes = model_tensor_beside(checkpoint, name, strlen(name), CODES_SUFFIX);
    if (!codes || codes->module < 0)
        return not_found("module", name, codes ? ": those weights are not quantized" : "");
    if (!same_text(checkpoint->modules[codes->module].name, name))
        return not_found("module", name, ": that is the name of one of a module's tensors");
    return codes->module;
}

kbit_status kbit_checkpoint_get_module(const kbit_checkpoint *checkpoint, int64_t module,
                                       kbit_module_info *info) {
    REQUIRE(checkpoint);
    TRY(check_number("module", module, checkpoint->module_count));
    const stored_module *stored = &checkpoint->modules[module];
    const kbit_module_info ours = {
        .name = stored->name,
        .format = stored->format,
        .dtype = stored->dtype,
        .n = stored->n,
        .k = stored->k,
        .block_size = stored->block_size,
        .nested = stored->nested_absmax != NULL,
        .rank = stored->rank,
        .shape = stored->shape,
        .bytes = stored->bytes,
        .codes_tensor = stored->codes - checkpoint->tensors,
        .bias_tensor = stored->bias ? stored->bias - checkpoint->tensors : -1,
    };
    return struct_write(info, &ours, sizeof ours, "kbit_module_info");
}
