/* What quantizing and dequantizing share: the walk over shards, the index, side files, progress. */
#ifndef KBIT_CHECKPOINT_CONVERSION_H
#define KBIT_CHECKPOINT_CONVERSION_H

#include "checkpoint/safetensors/shard_writer.h"

typedef struct conversion conversion;

typedef kbit_status (*tensor_step)(conversion *job, const stored_tensor *tensor);

struct conversion {
    /* Set by the caller. */
    const kbit_checkpoint *source;
    const kbit_checkpoint *adapter; /* or NULL */
    kbit_device *device;
    tensor_step declare; /* declares to `writer` whatever a source tensor becomes */
    tensor_step write;   /* appends the same */
    void *state;
    json_t *config_changes;       /* as for config_rewrite */
    const char *tokenizer_folder; /* or NULL: one whose tokenizer, if it has one, is the result's */
    bool mark_conv1d;

    staged_output output;
    shard_writer writer;
    void *chunk; /* CHUNK_BYTES of scratch */
    uint64_t bytes_done;
};

kbit_status conversion_run(conversion *job, const kbit_destination *destination);

/* Reports that `bytes` more than bytes_done are done, and fails if the caller cancels. */
kbit_status conversion_progress(const conversion *job, const char *item, uint64_t bytes);

/* Append to the shard. */
kbit_status conversion_copy_tensor(conversion *job, const stored_tensor *tensor);
kbit_status conversion_download(conversion *job, const void *device_bytes, size_t size);

#endif
