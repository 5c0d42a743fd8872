/* Reads the values of a floating-point tensor or of a quantized module, some rows at a time. */
#ifndef KBIT_CHECKPOINT_ROW_READER_H
#define KBIT_CHECKPOINT_ROW_READER_H

#include "checkpoint/model/device.h"

typedef struct {
    const kbit_checkpoint *model;
    const stored_tensor *tensor;
    int64_t rows, columns; /* leading sizes multiply to rows; a vector is one column */
    int64_t step;          /* the most rows of one read */
    const kbit_layer *layer;
    device_pool pool;
    void *device_rows;
    void *transposed;
} row_reader;

/* `tensor` is floating-point, or a module's codes. `transpose` applies to dense matrices. Call
 * row_reader_close whatever the result. */
kbit_status row_reader_open(row_reader *reader, const kbit_checkpoint *model,
                            const stored_tensor *tensor, bool transpose, kbit_device *device);

/* How many rows the read at `first` gives. */
static inline int64_t row_reader_count(const row_reader *reader, int64_t first) {
    return (int64_t)smaller(reader->step, reader->rows - first);
}

/* Room for one read as f32, which the caller frees; NULL if there is no memory. */
float *row_reader_new_buffer(const row_reader *reader);

kbit_status row_reader_read(const row_reader *reader, int64_t first, kbit_dtype dtype, void *dst);
void row_reader_close(row_reader *reader);

#endif
