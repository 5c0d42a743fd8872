/* A peft LoRA adapter, matched to the tensors of a model. */
#ifndef KBIT_CHECKPOINT_LORA_H
#define KBIT_CHECKPOINT_LORA_H

#include "checkpoint/model/model.h"

/* The weights change by scale * b * a. */
typedef struct {
    const stored_tensor *a, *b; /* [rank, k] and [n, rank], in the adapter */
    char *path;                 /* the module, as the adapter names it */
    bool transposed;            /* the model's tensor is dense and [k, n] */
    double rank, alpha;
    float scale;
} lora_update;

typedef struct {
    kbit_checkpoint *tensors;
    lora_update *updates; /* one for each tensor of the model; `a` is NULL where nothing changes */
    size_t update_count;
    int64_t merged_count;
    char *config_path;
    json_t *config;
} lora_adapter;

/* Refuses, by name, any setting or tensor that a sum of products would not honour. Call
 * lora_close whatever the result. */
kbit_status lora_open(lora_adapter *adapter, const char *path, const kbit_checkpoint *model);
void lora_close(lora_adapter *adapter);

#endif
