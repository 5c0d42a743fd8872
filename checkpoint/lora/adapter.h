/* A peft LoRA adapter: its settings, and its tensors grouped by the tensor that they change. */
#ifndef KBIT_CHECKPOINT_LORA_ADAPTER_H
#define KBIT_CHECKPOINT_LORA_ADAPTER_H

#include "checkpoint/model/model.h"

/* peft calls a wrapped module so. Where two parameters of one module are adapted, the inner
 * wrapper has it in its path. */
#define WRAPPED ".base_layer"

#define CANNOT_MERGE(path, format, ...)                                                            \
    FAIL(KBIT_ERROR_UNSUPPORTED, "%s: cannot merge " format, path, __VA_ARGS__)

/* Weights [n, k] change by scale * b * a. For E experts, a is [E, rank, k] and b is [n, rank, E],
 * each stored as a matrix. Any tensor may be NULL. */
typedef struct {
    const char *name; /* of the tensor, in the loaded model */
    const stored_tensor *a, *b;
    const stored_tensor *b_bias;      /* scale times this is added to the layer's bias */
    const stored_tensor *magnitude;   /* DoRA: the norm that each of the n rows then gets */
    const stored_tensor *replacement; /* takes the tensor's place, before any factors apply */
    bool is_embedding;

    /* Set as the entry is matched to a model. */
    char *path; /* what rank_pattern and alpha_pattern are matched with; NULL if it has no use */
    bool is_on_experts, replaces;
    int64_t rows_matched;
    double rank, alpha;
    float scale;
} lora_entry;

typedef struct {
    kbit_checkpoint *tensors;
    char *folder, *config_path;
    json_t *config;
    lora_entry *entries;
    size_t entry_count;
    json_t *entry_numbers; /* by name */
} lora_adapter;

/* `path` is the adapter's folder or its weights. Call lora_close whatever the result. */
kbit_status lora_open(lora_adapter *adapter, const char *path);
void lora_close(lora_adapter *adapter);

/* The entry named `path` and then `suffix`, or NULL. */
lora_entry *lora_find(const lora_adapter *adapter, const char *path, const char *suffix);

#endif
