#include "checkpoint/lora/merge.h"

#include "checkpoint/lora/biases.h"
#include "checkpoint/lora/change.h"
#include "checkpoint/lora/heads.h"
#include "checkpoint/lora/settings.h"

static kbit_status check_placed(const lora_adapter *adapter, const lora_entry *entry) {
    const bool lost_factors = entry->a && !entry->path;
    if (!lost_factors && (!entry->replacement || entry->replaces))
        return KBIT_OK;
    return CANNOT_MERGE(
        adapter->tensors->path,
        "tensor '%s': the model stores no such weights. Is the adapter for another model?",
        (lost_factors ? entry->a : entry->replacement)->name);
}

static kbit_status check_all_experts(const lora_adapter *adapter, const lora_entry *entry) {
    if (!entry->is_on_experts)
        return KBIT_OK;
    const int64_t experts = entry->a->shape[0] / (int64_t)entry->rank;
    if (entry->rows_matched == experts * entry->b->shape[0])
        return KBIT_OK;
    return MALFORMED(
        "%s: module '%s' is for %lld experts of %lld rows, but the model has %lld rows in all",
        adapter->tensors->path, entry->path, (long long)experts, (long long)entry->b->shape[0],
        (long long)entry->rows_matched);
}

static kbit_status fit_all_factors(lora_merge *merge) {
    const kbit_checkpoint *model = merge->model;
    for (size_t i = 0; i < model->tensor_count; i++)
        if (merge->changes[i].factors)
            TRY(lora_fit_factors(merge, &model->tensors[i], &merge->changes[i]));
    for (size_t i = 0; i < merge->addition_count; i++) {
        lora_addition *added = &merge->additions[i];
        if (added->change.factors)
            TRY(lora_fit_factors(merge, added->origin, &added->change));
    }
    return KBIT_OK;
}

kbit_status lora_merge_plan(lora_merge *merge, const char *adapter_path,
                            const kbit_checkpoint *model, json_t *config_changes) {
    *merge = (lora_merge){.model = model, .config_changes = config_changes};
    lora_adapter *adapter = &merge->adapter;
    TRY(lora_open(adapter, adapter_path));
    merge->changes = calloc(model->tensor_count + 1, sizeof *merge->changes);
    if (!merge->changes)
        return OUT_OF_MEMORY();
    for (size_t i = 0; i < model->tensor_count; i++)
        TRY(lora_find_change(merge, &model->tensors[i], &merge->changes[i]));
    TRY(lora_plan_heads(merge));
    TRY(lora_add_biases(merge));
    for (size_t i = 0; i < adapter->entry_count; i++)
        TRY(check_placed(adapter, &adapter->entries[i]));
    TRY(lora_work_out_scales(adapter));
    TRY(fit_all_factors(merge));
    for (size_t i = 0; i < adapter->entry_count; i++) {
        TRY(check_all_experts(adapter, &adapter->entries[i]));
        merge->merged_count += !ends_with(adapter->entries[i].name, BIAS_SUFFIX);
    }
    return KBIT_OK;
}

void lora_merge_free(lora_merge *merge) {
    for (size_t i = 0; i < merge->addition_count; i++) {
        free(merge->additions[i].name);
        free(merge->additions[i].memory);
    }
    free(merge->additions);
    free(merge->changes);
    lora_close(&merge->adapter);
}
