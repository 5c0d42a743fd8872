#include "checkpoint/schemes/modules.h"

#include "checkpoint/schemes/bnb4.h"
#include "checkpoint/schemes/bnb8.h"
#include "checkpoint/schemes/flat_stack.h"
#include "checkpoint/schemes/packed.h"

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
    return model_find_packed_modules(model);
}

const stored_module *model_module(const kbit_checkpoint *model, const char *name) {
    static const char *const suffixes[] = {
        WEIGHT_SUFFIX, "", CODES_SUFFIX, COMPRESSED_SUFFIX, QWEIGHT_SUFFIX, BLOCKS_SUFFIX};
    for (size_t i = 0; i < COUNT_OF(suffixes); i++) {
        const stored_tensor *codes = model_tensor_beside(model, name, strlen(name), suffixes[i]);
        if (codes && codes->module >= 0 && same_text(model->modules[codes->module].name, name))
            return &model->modules[codes->module];
    }
    return NULL;
}

int64_t kbit_checkpoint_find_module(const kbit_checkpoint *checkpoint, const char *name) {
    if (!checkpoint || !name || strlen(name) > MAX_NAME_BYTES)
        return not_found("module", name, "");
    const stored_module *module = model_module(checkpoint, name);
    if (module)
        return module - checkpoint->modules;
    if (checkpoint->refusal) {
        not_found("module", name, ": ");
        kbit_set_error(KBIT_ERROR_ARGUMENT, "%s%s", kbit_last_error(), checkpoint->refusal);
        return -1;
    }
    const stored_tensor *near = model_tensor_beside(checkpoint, name, strlen(name), WEIGHT_SUFFIX);
    near = near ? near : model_tensor(checkpoint, name);
    return not_found("module", name,
                     !near              ? ""
                     : near->module < 0 ? ": those weights are not quantized"
                                        : ": that is the name of one of a module's tensors");
}

kbit_status kbit_checkpoint_get_module(const kbit_checkpoint *checkpoint, int64_t module,
                                       kbit_module_info *info) {
    REQUIRE(checkpoint);
    TRY(check_number("module", module, checkpoint->module_count));
    const stored_module *stored = &checkpoint->modules[module];
    const packed_module *packed = stored->packed;
    TRY(struct_check_size(info, "kbit_module_info"));
    if (packed && !KNOWS_PACKED(info, kbit_module_info, block_rows))
        return FAIL(KBIT_ERROR_UNSUPPORTED,
                    "module '%s' is %s, which needs the kbit_module_info of ABI 1.2", stored->name,
                    kbit_format_name(stored->format));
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
        .block_rows = packed ? packed->block_rows : 1,
        .scale_type = packed                  ? packed->scales->type
                      : stored->nested_absmax ? "U8"
                                              : "F32",
        .zero_points = packed && packed->is_asymmetric,
        .act_order = packed && packed->is_act_order,
    };
    return struct_write(info, &ours, sizeof ours, "kbit_module_info");
}
