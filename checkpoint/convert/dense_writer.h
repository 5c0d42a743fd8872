/* Appends a dense tensor to the shard a panel of rows at a time, merging an adapter on the way. */
#ifndef KBIT_CHECKPOINT_DENSE_WRITER_H
#define KBIT_CHECKPOINT_DENSE_WRITER_H

#include "checkpoint/convert/conversion.h"
#include "checkpoint/lora/merge.h"

/* The experts of a layer come in turns for its two stacks, and each needs all of a lora_B. */
enum { KEPT_FACTORS = 2 };

/* Zero it to start. */
typedef struct {
    struct {
        const stored_tensor *tensor;
        float *values;
    } kept[KEPT_FACTORS]; /* the last used first */
} dense_writer;

typedef struct {
    const stored_tensor *tensor; /* in the source, unless the change replaces it */
    const lora_change *change;
    kbit_dtype dtype;
    bool is_added; /* the source lacks it, so it is no progress */
} dense_request;

kbit_status write_dense(dense_writer *writer, conversion *job, const dense_request *request);
void dense_writer_free(dense_writer *writer);

#endif
