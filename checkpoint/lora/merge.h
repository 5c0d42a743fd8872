/* What an adapter does to each tensor of a dense model. */
#ifndef KBIT_CHECKPOINT_LORA_MERGE_H
#define KBIT_CHECKPOINT_LORA_MERGE_H

#include "checkpoint/lora/adapter.h"

/* All zeros change nothing. */
typedef struct {
    const stored_tensor *replacement; /* in the adapter */
    lora_entry *factors;
    bool is_bias;    /* it takes only the factors' b_bias */
    bool transposed; /* the weights are stored [k, n] */
    /* Which of the factors' experts and rows it takes. A stack starts at expert 0. */
    int64_t expert, first_row;
} lora_change;

/* A tensor that the model's files lack: a head that was tied, another task's, or a bias. */
typedef struct {
    char *name;
    const stored_tensor *origin; /* NULL if there is only the replacement */
    const stored_tensor *values; /* the replacement, or else the origin */
    lora_change change;
    void *memory; /* owned, or NULL: what holds an origin that was made for it */
} lora_addition;

typedef struct {
    lora_adapter adapter;
    const kbit_checkpoint *model;
    lora_change *changes; /* one for each tensor of the model */
    lora_addition *additions;
    size_t addition_count;
    json_t *config_changes; /* borrowed; as for config_rewrite */
    int64_t merged_count;
    bool has_own_vocabulary; /* the adapter replaces the embeddings or the head */
} lora_merge;

/* Refuses, by name, any tensor of the adapter that finds no place. Call lora_merge_free whatever
 * the result. */
kbit_status lora_merge_plan(lora_merge *merge, const char *adapter_path,
                            const kbit_checkpoint *model, json_t *config_changes);
void lora_merge_free(lora_merge *merge);

#endif
