#include "checkpoint/model/expert_checks.h"

#include <stdio.h>

#include "checkpoint/model/expert_matrices.h"

int64_t model_expert_count(const kbit_checkpoint *model) {
    static const char *const keys[] = {"num_local_experts", "num_experts", "n_routed_experts",
                                       "moe_num_experts"};
    int64_t count = 0;
    for (size_t i = 0; !count && i < COUNT_OF(keys); i++)
        count = model_config_size(model, keys[i]);
    return count;
}

/* `rest` follows the expert's number in the module's name. */
static kbit_status check_neighbour(const kbit_checkpoint *model, const stored_module *module,
                                   const char *path, long long number, const char *rest) {
    char name[2 * MODULE_PATH_BYTES];
    snprintf(name, sizeof name, "%s.%lld%s" WEIGHT_SUFFIX, path, number, rest);
    const stored_tensor *other = model_tensor(model, name);
    if (!other)
        return MALFORMED("%s lacks the expert '%s'", model->path, name);
    const stored_module *packed = other->module >= 0 ? &model->modules[other->module] : NULL;
    const int64_t *shape = packed ? packed->shape : other->shape;
    if ((packed ? packed->rank : other->rank) == 2 && shape[0] == module->n &&
        shape[1] == module->k)
        return KBIT_OK;
    return MALFORMED("%s: the experts '%s' and '%s' differ in shape", model->path, module->name,
                     name);
}

kbit_status check_experts(const kbit_checkpoint *model) {
    const int64_t count = model_expert_count(model);
    for (size_t i = 0; *experts_layout(model) && i < model->module_count; i++) {
        const stored_module *module = &model->modules[i];
        char path[MODULE_PATH_BYTES];
        if (module->rank != 2 || module->codes->rank == 3 || !experts_path(module->codes, path))
            continue;
        char *rest;
        const long long number = strtoll(module->name + strlen(path) + 1, &rest, 10);
        if (number > 0)
            TRY(check_neighbour(model, module, path, number - 1, rest));
        if (number < count - 1)
            TRY(check_neighbour(model, module, path, number + 1, rest));
    }
    return KBIT_OK;
}
