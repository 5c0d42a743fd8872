#include "checkpoint/convert/lora.h"

#include <math.h>
#include <stdio.h>

#include "checkpoint/convert/pattern.h"
#include "checkpoint/model/architecture.h"

#define PEFT_PREFIX "base_model.model."

enum { MAX_PATTERNS = 4096 };

/* peft's values for keys that are absent. */
static const double DEFAULT_RANK = 8;
static const double DEFAULT_ALPHA = 8;

#define CANNOT_MERGE(path, format, ...)                                                            \
    FAIL(KBIT_ERROR_UNSUPPORTED, "%s: cannot merge " format, path, __VA_ARGS__)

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
        {"use_dora", "DoRA"},
        {"use_qalora", "QA-LoRA"},
        {"use_bdlora", "block-diagonal LoRA"},
        {"lora_bias", "a bias on lora_B"},
        {"alora_invocation_tokens", "activated LoRA"},
        {"arrow_config", "Arrow routing"},
        {"kasa_config", "KaSA"},
        {"monteclora_config", "MonteCLoRA"},
        {"layer_replication", "replicated layers"},
        {"target_parameters", "LoRA on fused parameters"},
        {"trainable_token_indices", "trained tokens"},
    };
    const char *path = adapter->config_path;
    const char *type = json_text_of(adapter->config, "peft_type");
    if (!same_text(type, "LORA"))
        return CANNOT_MERGE(path, "peft_type '%s', only LORA", type);
    for (size_t i = 0; i < COUNT_OF(variants); i++)
        if (is_set(json_object_get(adapter->config, variants[i].key)))
            return CANNOT_MERGE(path, "%s (%s)", variants[i].key, variants[i].meaning);
    const char *bias = json_text_of(adapter->config, "bias");
    if (*bias && !same_text(bias, "none"))
        return CANNOT_MERGE(path, "trained biases (bias is '%s')", bias);
    const char *initialization = json_text_of(adapter->config, "init_lora_weights");
    if (!keeps_base_weights(initialization))
        return CANNOT_MERGE(path, "init_lora_weights '%s', which changes the base model too",
                            initialization);
    return KBIT_OK;
}

static kbit_status read_settings(lora_adapter *adapter, const char *path) {
    char *folder = NULL;
    char *name = NULL;
    kbit_status status = adapter->tensors->is_folder ? KBIT_OK : path_split(path, &folder, &name);
    if (status == KBIT_OK)
        status = path_join(folder ? folder : path, ADAPTER_CONFIG_NAME, &adapter->config_path);
    free(folder);
    free(name);
    TRY(status);
    json_text text;
    TRY(json_text_read(adapter->config_path, MAX_CONFIG_BYTES, &text));
    status = json_text_decode_settings(&text, &adapter->config);
    json_text_free(&text);
    return status == KBIT_OK ? check_settings(adapter) : status;
}

static const stored_tensor *find_factor(const lora_adapter *adapter, const char *path,
                                        char factor) {
    static const char *const prefixes[] = {PEFT_PREFIX, ""};
    static const char *const adapter_names[] = {"", ".default"};
    for (size_t i = 0; *path && i < COUNT_OF(prefixes); i++)
        for (size_t j = 0; j < COUNT_OF(adapter_names); j++) {
            char name[2 * MODULE_PATH_BYTES];
            snprintf(name, sizeof name, "%s%s.lora_%c%s" WEIGHT_SUFFIX, prefixes[i], path, factor,
                     adapter_names[j]);
            const stored_tensor *tensor = model_tensor(adapter->tensors, name);
            if (tensor)
                return tensor;
        }
    return NULL;
}

static bool is_float_matrix(const stored_tensor *tensor) {
    return tensor->dtype && tensor->rank == 2 && tensor->count > 0;
}

static kbit_status check_shapes(const lora_adapter *adapter, const kbit_checkpoint *model,
                                const stored_tensor *weight, lora_update *update) {
    const char *path = adapter->tensors->path;
    if (!update->b)
        return MALFORMED("%s: module '%s' has lora_A but no lora_B", path, update->path);
    const stored_module *module = weight->module >= 0 ? &model->modules[weight->module] : NULL;
    if (!is_float_matrix(update->a) || !is_float_matrix(update->b) ||
        (module ? module->rank != 2 : !is_float_matrix(weight)))
        return CANNOT_MERGE(path, "module '%s', which is no linear layer", update->path);
    /* peft goes by the layer's class, and overrules fan_in_fan_out where that disagrees. */
    const bool told = is_set(json_object_get(adapter->config, "fan_in_fan_out"));
    update->transposed = !module && (is_conv1d(model, weight) ||
                                     (told && !model->architecture && !model->has_conv1d));
    const int64_t n = module ? module->n : weight->shape[update->transposed];
    const int64_t k = module ? module->k : weight->shape[!update->transposed];
    const int64_t *a = update->a->shape;
    const int64_t *b = update->b->shape;
    if (b[0] == n && b[1] == a[0] && a[1] == k)
        return KBIT_OK;
    return MALFORMED("%s: module '%s' has lora_B %lld x %lld and lora_A %lld x %lld, but the "
                     "model's weights are %lld x %lld: is the adapter for another model?",
                     path, update->path, (long long)b[0], (long long)b[1], (long long)a[0],
                     (long long)a[1], (long long)n, (long long)k);
}

static kbit_status match_tensor(lora_adapter *adapter, const kbit_checkpoint *model, size_t number,
                                bool *used) {
    const stored_tensor *weight = &model->tensors[number];
    lora_update *update = &adapter->updates[number];
    if (!ends_with(weight->name, WEIGHT_SUFFIX))
        return KBIT_OK;
    module_paths paths;
    module_paths_of(model, weight, &paths);
    const char *path = paths.forms[find_factor(adapter, paths.forms[0], 'A') ? 0 : 1];
    update->a = find_factor(adapter, path, 'A');
    if (!update->a)
        return KBIT_OK;
    update->b = find_factor(adapter, path, 'B');
    TRY(format_text(&update->path, "%s", path));
    TRY(check_shapes(adapter, model, weight, update));
    used[update->a - adapter->tensors->tensors] = true;
    used[update->b - adapter->tensors->tensors] = true;
    adapter->merged_count++;
    return KBIT_OK;
}

static const char *why_unused(const char *name) {
    if (strstr(name, ".lora_embedding_"))
        return "it adapts an embedding";
    if (strstr(name, ".lora_A.") || strstr(name, ".lora_B."))
        return "it lacks its other factor, or the model stores no such weights (they are tied, or "
               "the adapter is for another model)";
    return "it replaces a tensor of the model (modules_to_save, or saved embedding layers)";
}

static kbit_status match_tensors(lora_adapter *adapter, const kbit_checkpoint *model, bool *used) {
    const kbit_checkpoint *tensors = adapter->tensors;
    for (size_t i = 0; i < model->tensor_count; i++)
        TRY(match_tensor(adapter, model, i, used));
    for (size_t i = 0; i < tensors->tensor_count; i++)
        if (!used[i])
            return CANNOT_MERGE(tensors->path, "tensor '%s': %s", tensors->tensors[i].name,
                                why_unused(tensors->tensors[i].name));
    return adapter->merged_count ? KBIT_OK : MALFORMED("%s has no tensors", tensors->path);
}

/* One setting that patterns may override for some modules. */
typedef struct {
    const char *key, *patterns_key;
    double fallback;
    size_t field; /* its offset in lora_update */
} lora_setting;

/* Gives `value` to the updates that match, if there is a pattern, and have none yet. */
static kbit_status assign(lora_adapter *adapter, const lora_setting *setting,
                          const module_pattern *pattern, double value) {
    for (size_t i = 0; i < adapter->update_count; i++) {
        lora_update *update = &adapter->updates[i];
        double *field = (double *)((char *)update + setting->field);
        bool applies = update->a && isnan(*field);
        if (applies && pattern)
            TRY(pattern_match(pattern, update->path, &applies));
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

static kbit_status work_out_scales(lora_adapter *adapter) {
    for (size_t i = 0; i < adapter->update_count; i++)
        adapter->updates[i].rank = adapter->updates[i].alpha = NAN;
    TRY(apply_setting(
        adapter, &(lora_setting){"r", "rank_pattern", DEFAULT_RANK, offsetof(lora_update, rank)}));
    TRY(apply_setting(adapter, &(lora_setting){"lora_alpha", "alpha_pattern", DEFAULT_ALPHA,
                                               offsetof(lora_update, alpha)}));
    const bool rank_stabilized = is_set(json_object_get(adapter->config, "use_rslora"));
    for (size_t i = 0; i < adapter->update_count; i++) {
        lora_update *update = &adapter->updates[i];
        if (!update->a)
            continue;
        if (update->rank != (double)update->a->shape[0])
            return MALFORMED("%s gives module '%s' rank %.0f, but its tensors have rank %lld",
                             adapter->config_path, update->path, update->rank,
                             (long long)update->a->shape[0]);
        update->scale =
            (float)(update->alpha / (rank_stabilized ? sqrt(update->rank) : update->rank));
    }
    return KBIT_OK;
}

kbit_status lora_open(lora_adapter *adapter, const char *path, const kbit_checkpoint *model) {
    *adapter = (lora_adapter){0};
    TRY(kbit_checkpoint_open(path, &adapter->tensors));
    TRY(read_settings(adapter, path));
    adapter->updates = calloc(model->tensor_count + 1, sizeof *adapter->updates);
    if (!adapter->updates)
        return OUT_OF_MEMORY();
    adapter->update_count = model->tensor_count;
    bool *used = calloc(adapter->tensors->tensor_count + 1, sizeof *used);
    const kbit_status status = used ? match_tensors(adapter, model, used) : OUT_OF_MEMORY();
    free(used);
    return status == KBIT_OK ? work_out_scales(adapter) : status;
}

void lora_close(lora_adapter *adapter) {
    for (size_t i = 0; i < adapter->update_count; i++)
        free(adapter->updates[i].path);
    free(adapter->updates);
    json_decref(adapter->config);
    free(adapter->config_path);
    kbit_checkpoint_close(adapter->tensors);
}
