#ifndef KBIT_CHECKPOINT_TRANSPOSE_H
#define KBIT_CHECKPOINT_TRANSPOSE_H

#include "checkpoint/model/model.h"

/* Writes src[rows, columns] as the columns of dst, whose rows are `dst_columns` values apart. */
void transpose_values(void *dst, int64_t dst_columns, const void *src, int64_t rows,
                      int64_t columns, kbit_dtype dtype);

/* Reads a floating-point matrix, transposed, into a new buffer that the caller frees. */
kbit_status read_transposed(const kbit_checkpoint *model, const stored_tensor *matrix,
                            kbit_dtype dtype, void **values);

/* How many rows of f32 make a chunk; at least one. */
static inline int64_t rows_per_chunk(int64_t columns) {
    const int64_t rows = CHUNK_BYTES / (int64_t)sizeof(float) / (columns ? columns : 1);
    return rows ? rows : 1;
}

#endif
