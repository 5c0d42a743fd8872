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

/* NULL unless it is a matrix, quantized or not. */
static const int64_t *matrix_shape(const kbit_checkpoint *model, const stored_tensor *tensor) {
    const stored_module *module = tensor->module >= 0 ? &model->modules[tensor->module] : NULL;
    if (module)
        return module->rank == 2 ? module->shape : NULL;
    return tensor->rank == 2 ? tensor->shape : NULL;
}

/* `rest` follows the expert's number in the tensor's name. */
static kbit_status check_neighbour(const kbit_checkpoint *model, const stored_tensor *weight,
                                   const char *path, long long number, const char *rest) {
    char name[2 * MODULE_PATH_BYTES];
    snprintf(name, sizeof name, "%s.%lld%s", path, number, rest);
    const stored_tensor *other = model_tensor(model, name);
    if (!other)
        return MALFORMED("%s lacks the expert '%s'", model->path, name);
    const int64_t *shape = matrix_shape(model, other);
    if (shape && memcmp(shape, matrix_shape(model, weight), 2 * sizeof *shape) == 0)
        return KBIT_OK;
    return MALFORMED("%s: the experts '%s' and '%s' differ in shape", model->path, weight->name,
                     name);
}

kbit_status check_expert(const kbit_checkpoint *model, const stored_tensor *weight) {
    char path[MODULE_PATH_BYTES];
    if (!*experts_layout(model) || weight->rank == 3 || !matrix_shape(model, weight) ||
        !experts_path(weight, path))
        return KBIT_OK;
    char *rest;
    const long long number = strtoll(weight->name + strlen(path) + 1, &rest, 10);
    if (number > 0)
        TRY(check_neighbour(model, weight, path, number - 1, rest));
    return number < model_expert_count(model) - 1
               ? check_neighbour(model, weight, path, number + 1, rest)
               : KBIT_OK;
}

kbit_status check_experts(const kbit_checkpoint *model) {
    for (size_t i = 0; i < model->module_count - model->packed_count; i++)
        TRY(check_expert(model, model->modules[i].codes));
    return KBIT_OK;
}
