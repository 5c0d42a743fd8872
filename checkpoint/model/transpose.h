#ifndef KBIT_CHECKPOINT_TRANSPOSE_H
#define KBIT_CHECKPOINT_TRANSPOSE_H

#include "checkpoint/model/model.h"

/* Reads a floating-point matrix, or each of a stack, transposed into a new buffer that the caller
 * frees. */
kbit_status read_transposed(const kbit_checkpoint *model, const stored_tensor *tensor,
                            kbit_dtype dtype, void **values);

/* How many rows of f32 make a chunk; at least one. */
static inline int64_t rows_per_chunk(int64_t columns) {
    const int64_t rows = CHUNK_BYTES / (int64_t)sizeof(float) / (columns ? columns : 1);
    return rows ? rows : 1;
}

#endif
