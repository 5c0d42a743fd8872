/* Tensors that no file holds as they are: a decoded module, or a part of another tensor. */
#ifndef KBIT_CHECKPOINT_DERIVED_H
#define KBIT_CHECKPOINT_DERIVED_H

#include "checkpoint/model/model.h"

/* The first member of whatever a kind of derived tensor needs. A row runs along the last axis. */
typedef struct derivation {
    kbit_status (*read_rows)(const struct derivation *self, int64_t first, int64_t rows,
                             kbit_dtype dtype, void *dst);
} derivation;

/* It takes the place of `origin` in the files, and borrows the other arguments. */
stored_tensor derived_tensor(const stored_tensor *origin, const char *name, kbit_dtype dtype,
                             int64_t *shape, int rank, const derivation *reader);

kbit_status derived_read_values(const stored_tensor *tensor, int64_t first, int64_t count,
                                kbit_dtype dtype, void *dst);

/* Writes src[rows, columns] as the columns of dst. The strides are those of their rows. An item
 * has a `size` of 1, 2 or 4 bytes. */
void transpose_window(void *dst, int64_t dst_stride, const void *src, int64_t src_stride,
                      int64_t rows, int64_t columns, size_t size);

#endif
