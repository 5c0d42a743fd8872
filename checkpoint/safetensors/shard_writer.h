/* Writes one safetensors file: declare every tensor, start, then append their bytes in the same
 * order. Zero it first, and call shard_writer_free whatever happens. */
#ifndef KBIT_CHECKPOINT_SHARD_WRITER_H
#define KBIT_CHECKPOINT_SHARD_WRITER_H

#include "checkpoint/destination/output.h"
#include "checkpoint/safetensors/safetensors.h"

typedef struct {
    char *name;
    int64_t *shape;
    const char *type;
    int rank;
    uint64_t offset, bytes;
} planned_tensor;

typedef struct {
    planned_tensor *tensors;
    size_t count;
    uint64_t data_start, data_bytes;
    size_t current;  /* the tensor that is being filled */
    uint64_t filled; /* its bytes so far */
    open_file file;
    bool started;
} shard_writer;

/* The name is the first `length` bytes of `stem`, then `suffix`. `type` is borrowed. */
kbit_status shard_writer_declare(shard_writer *writer, const char *stem, size_t length,
                                 const char *suffix, const char *type, const int64_t *shape,
                                 int rank);

/* Declares a tensor as it is in its source, whose type kbit may not know. */
kbit_status shard_writer_declare_copy(shard_writer *writer, const stored_tensor *tensor);

kbit_status shard_writer_start(shard_writer *writer, staged_output *output, const char *name,
                               const json_t *metadata);
kbit_status shard_writer_append(shard_writer *writer, const void *bytes, size_t size);
kbit_status shard_writer_finish(shard_writer *writer);
void shard_writer_free(shard_writer *writer);

#endif
