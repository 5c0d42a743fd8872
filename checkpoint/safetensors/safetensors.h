/* The safetensors format, and the reader of its headers. */
#ifndef KBIT_CHECKPOINT_SAFETENSORS_H
#define KBIT_CHECKPOINT_SAFETENSORS_H

#include "checkpoint/model/model.h"

#define METADATA_KEY "__metadata__"

enum { HEADER_LENGTH_BYTES = 8 };

/* Adds the shard at `path`, which it takes over, and its tensors, unsorted. */
kbit_status safetensors_add_shard(kbit_checkpoint *model, char *path);

typedef struct {
    const char *label; /* the model, for messages */
    uint64_t header_bytes;
    size_t tensors;
} shard_totals;

/* Adds a shard to the totals, and refuses them past the limits. It decodes no entry and keeps
 * nothing, so it is several times cheaper than adding the shard. */
kbit_status safetensors_survey(const char *path, shard_totals *totals);

/* Bytes per value; 0 for a type that kbit does not know. */
size_t safetensors_type_size(const char *type);
const char *safetensors_type_of(kbit_dtype dtype);

#endif
