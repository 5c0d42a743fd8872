#include "checkpoint/schemes/scheme.h"

const char *kbit_format_name(kbit_format format) {
    static const char *const names[] = {
        [KBIT_FORMAT_NF4] = "nf4",     [KBIT_FORMAT_FP4] = "fp4",
        [KBIT_FORMAT_INT8] = "int8",   [KBIT_FORMAT_MXFP4] = "mxfp4",
        [KBIT_FORMAT_INT4] = "int4",   [KBIT_FORMAT_NVFP4] = "nvfp4",
        [KBIT_FORMAT_FP8] = "fp8",     [KBIT_FORMAT_INT8_WEIGHTS] = "int8w",
        [KBIT_FORMAT_DENSE] = "dense",
    };
    return (size_t)format < COUNT_OF(names) ? names[format] : NULL;
}

kbit_status module_claim(kbit_checkpoint *model, stored_module *module, const stored_tensor *part) {
    if (part->module >= 0)
        return BAD_MODULE("has two states, which share tensor '%s'", part->name);
    model->tensors[part - model->tensors].module = (int)model->module_count - 1;
    module->bytes += part->bytes;
    return KBIT_OK;
}

kbit_status module_claim_part(kbit_checkpoint *model, stored_module *module, const char *stem,
                              const char *suffix, const char *type, int64_t count,
                              const stored_tensor **part) {
    *part = model_tensor_beside(model, stem, strlen(stem), suffix);
    if (!*part)
        return BAD_MODULE("lacks its tensor '%s%s'", stem, suffix);
    if (!same_text((*part)->type, type) || (*part)->count != count)
        return BAD_MODULE("needs %lld values of %s in '%s', not %lld of %s", (long long)count, type,
                          (*part)->name, (long long)(*part)->count, (*part)->type);
    return module_claim(model, module, *part);
}

kbit_status module_add(kbit_checkpoint *model, const scheme *stored_as, const stored_tensor *codes,
                       const char *suffix, const char *dense_suffix, stored_module **added) {
    TRY(grow_array(&model->modules, model->module_count, sizeof *model->modules));
    stored_module *module = *added = &model->modules[model->module_count++];
    *module = (stored_module){.scheme = stored_as, .codes = codes};
    const size_t length = length_without(codes->name, suffix);
    module->bias = model_tensor_beside(model, codes->name, length, BIAS_SUFFIX);
    TRY(format_text(&module->name, "%.*s", (int)length, codes->name));
    TRY(format_text(&module->dense_name, "%s%s", module->name, dense_suffix));
    return module_claim(model, module, codes);
}

void model_drop_modules(kbit_checkpoint *model, size_t first) {
    for (size_t i = 0; i < model->tensor_count; i++)
        if (model->tensors[i].module >= (int)first)
            model->tensors[i].module = -1;
    while (model->module_count > first) {
        stored_module *module = &model->modules[--model->module_count];
        free(module->name);
        free(module->dense_name);
        free(module->shape);
        free(module->packed);
    }
}

kbit_status module_set_shape(const kbit_checkpoint *model, stored_module *module,
                             const int64_t *shape, int rank) {
    module->shape = calloc(rank + 1, sizeof *shape);
    if (!module->shape)
        return OUT_OF_MEMORY();
    memcpy(module->shape, shape, rank * sizeof *shape);
    module->rank = rank;
    module->k = rank ? shape[rank - 1] : 1;
    module->n = 1;
    for (int i = 0; i + 1 < rank; i++)
        module->n *= shape[i];
    if (module->bias && (!module->bias->dtype || module->bias->count != module->n))
        return BAD_MODULE("has %lld outputs, but a bias of %lld values of %s", (long long)module->n,
                          (long long)module->bias->count, module->bias->type);
    return KBIT_OK;
}
