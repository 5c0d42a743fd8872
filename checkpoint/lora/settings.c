#include "checkpoint/lora/settings.h"

#include <math.h>

#include "checkpoint/lora/pattern.h"

enum { MAX_PATTERNS = 4096 };

/* peft's values for keys that are absent. */
static const double DEFAULT_RANK = 8;
static const double DEFAULT_ALPHA = 8;

static bool is_set(const json_t *value) {
    return json_is_true(value) || json_number_value(value) != 0 || json_string_length(value) ||
           json_array_size(value) || json_object_size(value);
}

/* The other ways to start an adapter also change the base model's weights. */
static bool keeps_base_weights(const char *initialization) {
    return !*initialization || same_text(initialization, "gaussian") ||
           same_text(initialization, "eva") || same_text(initialization, "orthogonal");
}

static kbit_status check_settings(const lora_adapter *adapter) {
    static const struct {
        const char *key, *meaning;
    } variants[] = {
        {"use_qalora", "QA-LoRA"},
        {"use_bdlora", "block-diagonal LoRA"},
        {"alora_invocation_tokens", "activated LoRA"},
        {"arrow_config", "Arrow routing"},
        {"kasa_config", "KaSA"},
        {"monteclora_config", "MonteCLoRA"},
        {"layer_replication", "replicated layers"},
        {"trainable_token_indices", "trained tokens"},
    };
    const char *path = adapter->config_path;
    const char *type = json_text_of(adapter->config, "peft_type");
    if (!same_text(type, "LORA"))
        return CANNOT_MERGE(path, "peft_type '%s', only LORA", type);
    for (size_t i = 0; i < COUNT_OF(variants); i++)
        if (is_set(json_object_get(adapter->config, variants[i].key)))
            return CANNOT_MERGE(path, "%s (%s)", variants[i].key, variants[i].meaning);
    const char *initialization = json_text_of(adapter->config, "init_lora_weights");
    if (!keeps_base_weights(initialization))
        return CANNOT_MERGE(path, "init_lora_weights '%s', which changes the base model too",
                            initialization);
    return KBIT_OK;
}

kbit_status lora_read_settings(lora_adapter *adapter) {
    TRY(path_join(adapter->folder, ADAPTER_CONFIG_NAME, &adapter->config_path));
    json_text text;
    TRY(json_text_read(adapter->config_path, MAX_CONFIG_BYTES, &text));
    const kbit_status status = json_text_decode_settings(&text, &adapter->config);
    json_text_free(&text);
    return status == KBIT_OK ? check_settings(adapter) : status;
}

bool lora_is_set(const lora_adapter *adapter, const char *key) {
    return is_set(json_object_get(adapter->config, key));
}

bool lora_targets_parameter(const lora_adapter *adapter, const char *name) {
    const json_t *targets = json_object_get(adapter->config, "target_parameters");
    for (size_t i = 0; i < json_array_size(targets); i++) {
        const char *target = json_string_value(json_array_get(targets, i));
        const size_t before =
            target && ends_with(name, target) ? length_without(name, target) : SIZE_MAX;
        if (before == 0 || (before != SIZE_MAX && name[before - 1] == '.'))
            return true;
    }
    return false;
}

bool lora_saves_module_of(const lora_adapter *adapter, const char *name) {
    const json_t *modules = json_object_get(adapter->config, "modules_to_save");
    for (size_t i = 0; i < json_array_size(modules); i++) {
        const char *ending = json_string_value(json_array_get(modules, i));
        for (const char *at = name; ending && *ending && (at = strstr(at, ending)); at++)
            if (at[strlen(ending)] == '.')
                return true;
    }
    return false;
}

/* One setting that patterns may override for some modules. */
typedef struct {
    const char *key, *patterns_key;
    double fallback;
    size_t field; /* its offset in lora_entry */
} lora_setting;

/* Gives `value` to the entries that match, if there is a pattern, and have none yet. */
static kbit_status assign(lora_adapter *adapter, const lora_setting *setting,
                          const module_pattern *pattern, double value) {
    for (size_t i = 0; i < adapter->entry_count; i++) {
        lora_entry *entry = &adapter->entries[i];
        double *field = (double *)((char *)entry + setting->field);
        bool applies = entry->path && isnan(*field);
        if (applies && pattern)
            TRY(pattern_match(pattern, entry->path, &applies));
        if (applies)
            *field = value;
    }
    return KBIT_OK;
}

static kbit_status apply_setting(lora_adapter *adapter, const lora_setting *setting) {
    const char *path = adapter->config_path;
    json_t *patterns = json_object_get(adapter->config, setting->patterns_key);
    if ((is_set(patterns) && !json_is_object(patterns)) ||
        json_object_size(patterns) > MAX_PATTERNS)
        return MALFORMED("%s: %s is no object of up to %d entries", path, setting->patterns_key,
                         MAX_PATTERNS);
    const char *key;
    json_t *value;
    json_object_foreach(patterns, key, value) {
        if (!json_is_number(value))
            return MALFORMED("%s: '%s' in %s is not a number", path, key, setting->patterns_key);
        module_pattern pattern;
        kbit_status status = pattern_compile(&pattern, key, path);
        if (status == KBIT_OK)
            status = assign(adapter, setting, &pattern, json_number_value(value));
        pattern_free(&pattern);
        TRY(status);
    }
    value = json_object_get(adapter->config, setting->key);
    if (value && !json_is_number(value))
        return MALFORMED("%s: %s is not a number", path, setting->key);
    return assign(adapter, setting, NULL, value ? json_number_value(value) : setting->fallback);
}

kbit_status lora_work_out_scales(lora_adapter *adapter) {
    for (size_t i = 0; i < adapter->entry_count; i++)
        adapter->entries[i].rank = adapter->entries[i].alpha = NAN;
    TRY(apply_setting(
        adapter, &(lora_setting){"r", "rank_pattern", DEFAULT_RANK, offsetof(lora_entry, rank)}));
    TRY(apply_setting(adapter, &(lora_setting){"lora_alpha", "alpha_pattern", DEFAULT_ALPHA,
                                               offsetof(lora_entry, alpha)}));
    const bool rank_stabilized = is_set(json_object_get(adapter->config, "use_rslora"));
    for (size_t i = 0; i < adapter->entry_count; i++) {
        lora_entry *entry = &adapter->entries[i];
        entry->scale = (float)(entry->alpha / (rank_stabilized ? sqrt(entry->rank) : entry->rank));
    }
    return KBIT_OK;
}
