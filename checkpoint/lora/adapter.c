#include "checkpoint/lora/adapter.h"

#include <stdio.h>

#include "checkpoint/lora/settings.h"

#define PEFT_PREFIX "base_model.model."

/* A model may lie in the same folder. */
static kbit_status open_tensors(lora_adapter *adapter, const char *path) {
    char *name = NULL;
    if (path_kind_of(path) != PATH_FOLDER) {
        const kbit_status status = path_split(path, &adapter->folder, &name);
        free(name);
        return status == KBIT_OK ? kbit_checkpoint_open(path, &adapter->tensors) : status;
    }
    TRY(format_text(&adapter->folder, "%s", path));
    TRY(path_join(path, ADAPTER_STEM "safetensors", &name));
    const kbit_status status =
        kbit_checkpoint_open(path_kind_of(name) == PATH_FILE ? name : path, &adapter->tensors);
    free(name);
    return status;
}

static void cut_out(char *name, const char *part) {
    const size_t length = strlen(part);
    for (char *at = strstr(name, part); at; at = strstr(at, part))
        if (at[length] == '.' || at[length] == '\0')
            memmove(at, at + length, strlen(at + length) + 1);
        else
            at += length;
}

static kbit_status entry_named(lora_adapter *adapter, const char *name, lora_entry **entry) {
    *entry = lora_find(adapter, name, "");
    if (*entry)
        return KBIT_OK;
    if (json_object_set_new(adapter->entry_numbers, name,
                            json_integer((json_int_t)adapter->entry_count)))
        return OUT_OF_MEMORY();
    *entry = &adapter->entries[adapter->entry_count++];
    (*entry)->name = json_object_iter_key(json_object_iter_at(adapter->entry_numbers, name));
    return KBIT_OK;
}

/* Turns a tensor's name into its entry's, and gives the offset of its place there. */
static size_t take_role(char *name, size_t room) {
    static const struct {
        const char *ending;
        size_t field;
    } roles[] = {
        {".lora_A.weight", offsetof(lora_entry, a)},
        {".lora_B.weight", offsetof(lora_entry, b)},
        {".lora_B.bias", offsetof(lora_entry, b_bias)},
        {".lora_embedding_A", offsetof(lora_entry, a)},
        {".lora_embedding_B", offsetof(lora_entry, b)},
        {".lora_magnitude_vector", offsetof(lora_entry, magnitude)},
        {".lora_magnitude_vector.weight", offsetof(lora_entry, magnitude)},
    };
    /* A plain state dict still has the adapter's name. */
    if (strstr(name, ".lora_") || strstr(name, ".modules_to_save."))
        cut_out(name, ".default");
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (ends_with(name, roles[i].ending)) {
            const size_t length = length_without(name, roles[i].ending);
            snprintf(name + length, room - length, WEIGHT_SUFFIX);
            return roles[i].field;
        }
    cut_out(name, ".modules_to_save");
    cut_out(name, WRAPPED);
    return offsetof(lora_entry, replacement);
}

static kbit_status add_tensor(lora_adapter *adapter, const stored_tensor *tensor) {
    const kbit_checkpoint *tensors = adapter->tensors;
    /* The frozen twin of a saved module takes no part. */
    if (strstr(tensor->name, ".original_module."))
        return KBIT_OK;
    if (tensor->module >= 0)
        return CANNOT_MERGE(tensors->path, "tensor '%s', which is quantized", tensor->name);
    char name[MAX_NAME_BYTES + 1];
    const size_t prefix = starts_with(tensor->name, PEFT_PREFIX) ? strlen(PEFT_PREFIX) : 0;
    snprintf(name, sizeof name, "%s", tensor->name + prefix);
    const size_t field = take_role(name, sizeof name);
    lora_entry *entry;
    TRY(entry_named(adapter, name, &entry));
    const stored_tensor **place = (const stored_tensor **)((char *)entry + field);
    /* With bias="all", peft writes the bias of a saved module under both of its names. */
    if (*place && !strstr(tensor->name, ".modules_to_save.") &&
        !strstr((*place)->name, ".modules_to_save."))
        return MALFORMED("%s: '%s' and '%s' are the same tensor", tensors->path, (*place)->name,
                         tensor->name);
    *place = tensor;
    entry->is_embedding |= strstr(tensor->name, ".lora_embedding_") != NULL;
    return KBIT_OK;
}

static kbit_status check_complete(const lora_adapter *adapter, const lora_entry *entry) {
    const char *path = adapter->tensors->path;
    const int length = (int)length_without(entry->name, WEIGHT_SUFFIX);
    if (!entry->a && !entry->b && !entry->b_bias && !entry->magnitude)
        return KBIT_OK;
    if (!entry->a || !entry->b)
        return MALFORMED("%s: module '%.*s' has %s", path, length, entry->name,
                         entry->a ? "lora_A but no lora_B" : "no lora_A");
    if (lora_is_set(adapter, "use_dora") != (entry->magnitude != NULL))
        return MALFORMED(
            "%s: module '%.*s' has %s lora_magnitude_vector, which use_dora contradicts", path,
            length, entry->name, entry->magnitude ? "a" : "no");
    if (!entry->is_embedding && lora_is_set(adapter, "lora_bias") != (entry->b_bias != NULL))
        return MALFORMED("%s: module '%.*s' has %s lora_B.bias, which lora_bias contradicts", path,
                         length, entry->name, entry->b_bias ? "a" : "no");
    return KBIT_OK;
}

kbit_status lora_open(lora_adapter *adapter, const char *path) {
    *adapter = (lora_adapter){0};
    TRY(open_tensors(adapter, path));
    TRY(lora_read_settings(adapter));
    const kbit_checkpoint *tensors = adapter->tensors;
    adapter->entries = calloc(tensors->tensor_count + 1, sizeof *adapter->entries);
    adapter->entry_numbers = json_object();
    if (!adapter->entries || !adapter->entry_numbers)
        return OUT_OF_MEMORY();
    for (size_t i = 0; i < tensors->tensor_count; i++)
        TRY(add_tensor(adapter, &tensors->tensors[i]));
    for (size_t i = 0; i < adapter->entry_count; i++)
        TRY(check_complete(adapter, &adapter->entries[i]));
    return adapter->entry_count ? KBIT_OK : MALFORMED("%s has no tensors", tensors->path);
}

void lora_close(lora_adapter *adapter) {
    for (size_t i = 0; i < adapter->entry_count; i++)
        free(adapter->entries[i].path);
    free(adapter->entries);
    json_decref(adapter->entry_numbers);
    json_decref(adapter->config);
    free(adapter->config_path);
    free(adapter->folder);
    kbit_checkpoint_close(adapter->tensors);
}

lora_entry *lora_find(const lora_adapter *adapter, const char *path, const char *suffix) {
    char name[MAX_NAME_BYTES + 1];
    if (!*path || snprintf(name, sizeof name, "%s%s", path, suffix) > MAX_NAME_BYTES)
        return NULL;
    const json_t *number = json_object_get(adapter->entry_numbers, name);
    return number ? &adapter->entries[json_integer_value(number)] : NULL;
}
