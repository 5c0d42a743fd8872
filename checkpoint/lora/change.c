#include "checkpoint/lora/change.h"

#include <stdio.h>

#include "checkpoint/lora/settings.h"
#include "checkpoint/model/expert_matrices.h"
#include "checkpoint/model/path_template.h"

kbit_status lora_add_tensor(lora_merge *merge, const char *stem, int length, const char *suffix,
                            lora_addition **added) {
    TRY(grow_array(&merge->additions, merge->addition_count, sizeof *merge->additions));
    *added = &merge->additions[merge->addition_count++];
    **added = (lora_addition){0};
    return format_text(&(*added)->name, "%.*s%s", length, stem, suffix);
}

kbit_status lora_take_entry(const lora_adapter *adapter, lora_entry *entry, lora_change *change) {
    if (entry && entry->replacement) {
        entry->replaces = true;
        change->replacement = entry->replacement;
    }
    if (!entry || !entry->a)
        return KBIT_OK;
    change->factors = entry;
    if (entry->path)
        return KBIT_OK;
    const char *suffix = lora_targets_parameter(adapter, entry->name) ? "" : WEIGHT_SUFFIX;
    return format_text(&entry->path, "%.*s", (int)length_without(entry->name, suffix), entry->name);
}

/* A stack's name is in no key of the adapter. The wrappers nest in the order of the parameters, so
 * the first stack's has WRAPPED in its path if down_proj is adapted too. */
static kbit_status take_stack_entry(const lora_adapter *adapter, const char *module,
                                    const char *stack, lora_change *change) {
    char name[2 * MODULE_PATH_BYTES];
    snprintf(name, sizeof name, "%s.down_proj", module);
    const bool is_inner = !same_text(stack, "down_proj") && lora_targets_parameter(adapter, name);
    snprintf(name, sizeof name, "%s.%s", module, stack);
    lora_entry *entry =
        lora_find(adapter, module, is_inner ? WRAPPED WEIGHT_SUFFIX : WEIGHT_SUFFIX);
    if (!entry || !entry->a || !lora_targets_parameter(adapter, name))
        return KBIT_OK;
    change->factors = entry;
    entry->is_on_experts = true;
    return entry->path ? KBIT_OK : format_text(&entry->path, "%s", name);
}

/* The gate beside an expert's up projection, whose rows come first in their stack; or NULL. */
static const stored_tensor *gate_beside(const kbit_checkpoint *model, const stored_tensor *tensor) {
    static const char *const pairs[][2] = {{".up_proj" WEIGHT_SUFFIX, ".gate_proj" WEIGHT_SUFFIX},
                                           {".w3" WEIGHT_SUFFIX, ".w1" WEIGHT_SUFFIX}};
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        if (ends_with(tensor->name, pairs[i][0]))
            return model_tensor_beside(model, tensor->name,
                                       length_without(tensor->name, pairs[i][0]), pairs[i][1]);
    return NULL;
}

/* The parameter of the loaded model that holds these weights. */
static const char *stack_name(const stored_tensor *tensor, bool has_gate) {
    const text_span path = {tensor->name,
                            tensor->name + length_without(tensor->name, WEIGHT_SUFFIX)};
    if (ending_fit("down_proj w2 output_linear", path))
        return "down_proj";
    return !has_gate && ending_fit("up_proj", path) ? "up_proj" : "gate_up_proj";
}

static kbit_status find_expert_change(const lora_merge *merge, const stored_tensor *tensor,
                                      lora_change *change) {
    char stored[MODULE_PATH_BYTES];
    if (!experts_path(tensor, stored))
        return KBIT_OK;
    const stored_tensor *gate = gate_beside(merge->model, tensor);
    module_paths paths;
    module_paths_of(merge->model, &(stored_tensor){.name = stored}, &paths);
    for (int form = 0; form < MODULE_PATH_FORMS && !change->factors; form++)
        TRY(take_stack_entry(&merge->adapter, paths.forms[form], stack_name(tensor, gate), change));
    if (change->factors && tensor->rank == 2) {
        change->expert = strtoll(tensor->name + strlen(stored) + 1, NULL, 10);
        change->first_row = gate && gate->rank ? gate->shape[0] : 0;
    }
    return KBIT_OK;
}

static kbit_status find_under_path(const lora_merge *merge, const stored_tensor *tensor, char *path,
                                   lora_change *change) {
    const lora_adapter *adapter = &merge->adapter;
    const bool is_weight = ends_with(tensor->name, WEIGHT_SUFFIX);
    TRY(lora_take_entry(adapter, lora_find(adapter, path, is_weight ? WEIGHT_SUFFIX : ""), change));
    if (change->factors || !ends_with(tensor->name, BIAS_SUFFIX))
        return KBIT_OK;
    path[length_without(path, BIAS_SUFFIX)] = '\0';
    lora_entry *layer = lora_find(adapter, path, WEIGHT_SUFFIX);
    change->is_bias = layer && layer->b_bias;
    change->factors = change->is_bias ? layer : NULL;
    return KBIT_OK;
}

kbit_status lora_find_change(const lora_merge *merge, const stored_tensor *tensor,
                             lora_change *change) {
    module_paths paths;
    module_paths_of(merge->model, tensor, &paths);
    for (int form = 0; form < MODULE_PATH_FORMS && !change->factors; form++)
        TRY(find_under_path(merge, tensor, paths.forms[form], change));
    return change->factors ? KBIT_OK : find_expert_change(merge, tensor, change);
}

static bool is_float_matrix(const stored_tensor *tensor) {
    return tensor->dtype && tensor->rank == 2 && tensor->count > 0;
}

static bool is_stored_transposed(const lora_merge *merge, const stored_tensor *tensor,
                                 const lora_entry *entry) {
    const kbit_checkpoint *model = merge->model;
    /* Some files hold the transpose of the stack that transformers loads: only the shape shows it.
     */
    if (entry->is_on_experts)
        return tensor->rank == 3 &&
               (same_text(experts_layout(model), "transposed") || has_linear_experts(model) ||
                tensor->shape[1] != entry->b->shape[0]);
    /* peft goes by the layer's class, and overrules fan_in_fan_out where that disagrees. */
    const bool told = lora_is_set(&merge->adapter, "fan_in_fan_out") && !tensor->derived;
    return entry->is_embedding || is_conv1d(model, tensor) ||
           (told && !model->architecture && !model->has_conv1d);
}

static kbit_status check_rank(const lora_adapter *adapter, const lora_entry *entry) {
    const int64_t rows = entry->a->shape[0];
    const bool divides = entry->rank >= 1 && entry->rank <= (double)rows &&
                         entry->rank == (double)(int64_t)entry->rank &&
                         rows % (int64_t)entry->rank == 0;
    if (entry->is_on_experts ? divides : entry->rank == (double)rows)
        return KBIT_OK;
    return MALFORMED("%s gives module '%s' rank %.0f, but its tensors have rank %lld%s",
                     adapter->config_path, entry->path, entry->rank, (long long)rows,
                     entry->is_on_experts ? " for all experts together" : "");
}

static kbit_status check_vector(const lora_adapter *adapter, const stored_tensor *vector,
                                int64_t count) {
    if (!vector || (vector->dtype && vector->count == count))
        return KBIT_OK;
    return MALFORMED("%s: tensor '%s' is not %lld floating-point values", adapter->tensors->path,
                     vector->name, (long long)count);
}

kbit_status lora_fit_factors(const lora_merge *merge, const stored_tensor *tensor,
                             lora_change *change) {
    const lora_adapter *adapter = &merge->adapter;
    lora_entry *entry = change->factors;
    const stored_tensor *weight = change->replacement ? change->replacement : tensor;
    if (change->is_bias)
        return check_vector(adapter, entry->b_bias, weight->dtype ? weight->count : 0);
    const int rank = weight->rank;
    const bool is_stack = rank == 3 && entry->is_on_experts;
    if (!is_float_matrix(entry->a) || !is_float_matrix(entry->b) || (rank != 2 && !is_stack) ||
        !weight->dtype)
        return CANNOT_MERGE(adapter->tensors->path, "module '%s', which is no linear layer",
                            entry->path);
    change->transposed = is_stored_transposed(merge, tensor, entry);
    const int64_t *shape = weight->shape;
    const int64_t n = shape[is_stack + change->transposed];
    const int64_t k = shape[is_stack + !change->transposed];
    const int64_t *a = entry->a->shape;
    const int64_t *b = entry->b->shape;
    const bool has_rows =
        entry->is_on_experts && !is_stack ? change->first_row + n <= b[0] : n == b[0];
    if (!has_rows || b[1] != a[0] || a[1] != k)
        return MALFORMED("%s: module '%s' has lora_B %lld x %lld and lora_A %lld x %lld, but the "
                         "model's '%s' is %lld x %lld: is the adapter for another model?",
                         adapter->tensors->path, entry->path, (long long)b[0], (long long)b[1],
                         (long long)a[0], (long long)a[1], tensor->name, (long long)n,
                         (long long)k);
    TRY(check_rank(adapter, entry));
    const int64_t experts = a[0] / (int64_t)entry->rank;
    if (is_stack ? shape[0] != experts : change->expert >= experts)
        return MALFORMED(
            "%s: module '%s' is for %lld experts of rank %.0f, which '%s' does not fit",
            adapter->tensors->path, entry->path, (long long)experts, entry->rank, tensor->name);
    entry->rows_matched += is_stack ? n * experts : n;
    return check_vector(adapter, entry->magnitude, b[0]);
}
