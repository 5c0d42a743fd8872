/* A model as it would be if it were dense: each quantized module is one derived tensor, which is
 * decoded as it is read. A view serves one conversion, on one thread. */
#ifndef KBIT_CHECKPOINT_DENSE_VIEW_H
#define KBIT_CHECKPOINT_DENSE_VIEW_H

#include "checkpoint/convert/row_reader.h"
#include "checkpoint/model/derived.h"

typedef struct {
    kbit_checkpoint model; /* borrows all but its array of tensors */
    const kbit_checkpoint *source;
    kbit_device *device;
    void **allocations;
    size_t allocation_count;

    /* The one module that is in memory. */
    const derivation *loaded;
    row_reader rows;
} dense_view;

/* Zero the view first, and call dense_view_close whatever the result. */
kbit_status dense_view_open(dense_view *view, const kbit_checkpoint *source, kbit_device *device);
void dense_view_close(dense_view *view);

/* Zeroed memory that lasts as long as the view, or NULL. */
void *dense_view_alloc(dense_view *view, size_t bytes);

/* Copies the first `length` bytes of `stem`, and `suffix`, into such memory. */
const char *dense_view_name(dense_view *view, const char *stem, size_t length, const char *suffix);

/* Call model_sort_tensors after the last. */
kbit_status dense_view_add(dense_view *view, stored_tensor tensor);

#endif
