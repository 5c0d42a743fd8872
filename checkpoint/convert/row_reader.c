#include "checkpoint/convert/row_reader.h"

#include "checkpoint/layer/load.h"
#include "checkpoint/model/transpose.h"

static size_t buffer_bytes(const row_reader *reader) {
    return reader->step * reader->columns * sizeof(float);
}

kbit_status row_reader_open(row_reader *reader, const kbit_checkpoint *model,
                            const stored_tensor *tensor, bool transpose, kbit_device *device) {
    *reader = (row_reader){.model = model, .tensor = tensor, .pool = {.device = device}};
    const stored_module *module = tensor->module >= 0 ? &model->modules[tensor->module] : NULL;
    const int64_t count = module ? module->n * module->k : tensor->count;
    if (count == 0)
        return KBIT_OK;
    reader->columns = 1;
    if ((module ? module->rank : tensor->rank) >= 2)
        reader->columns = module ? module->k : tensor->shape[tensor->rank - (transpose ? 2 : 1)];
    reader->rows = count / reader->columns;
    reader->step = (int64_t)smaller(rows_per_chunk(reader->columns), reader->rows);
    if (!module)
        return transpose ? read_transposed(model, tensor, tensor->dtype, &reader->transposed)
                         : KBIT_OK;
    TRY(layer_load_exactly(model, module, device, &reader->layer));
    return device_pool_alloc(&reader->pool, buffer_bytes(reader), &reader->device_rows);
}

float *row_reader_new_buffer(const row_reader *reader) {
    return malloc(buffer_bytes(reader) + sizeof(float));
}

static kbit_status decode(const row_reader *reader, int64_t first, int64_t rows, kbit_dtype dtype) {
    const kbit_layer *layer = reader->layer;
    const int64_t columns = reader->columns;
    /* A vector is one row of its layer, so it is decoded by values. */
    if (columns != layer->k)
        return device_run(reader->pool.device, KBIT_OP_DEQUANTIZE4,
                          KBIT_ARGS(kbit_dequantize4_args, .dtype = dtype, .count = rows * columns,
                                    .first = first * columns, .weight = layer->weight4,
                                    .output = reader->device_rows));
    return kbit_layer_decode(layer,
                             KBIT_ARGS(kbit_layer_decode_args, .dtype = dtype, .first_row = first,
                                       .rows = rows, .output = reader->device_rows),
                             NULL);
}

kbit_status row_reader_read(const row_reader *reader, int64_t first, kbit_dtype dtype, void *dst) {
    const int64_t rows = row_reader_count(reader, first);
    const int64_t start = first * reader->columns;
    const int64_t count = rows * reader->columns;
    if (reader->layer) {
        TRY(decode(reader, first, rows, dtype));
        return kbit_download(reader->pool.device, dst, reader->device_rows,
                             count * kbit_dtype_size(dtype), NULL);
    }
    if (!reader->transposed)
        return model_read_values(reader->model, reader->tensor, start, count, dtype, dst);
    const kbit_dtype stored = reader->tensor->dtype;
    return kbit_convert(dst, dtype, (char *)reader->transposed + start * kbit_dtype_size(stored),
                        stored, count);
}

void row_reader_close(row_reader *reader) {
    device_pool_release(&reader->pool);
    kbit_layer_destroy(reader->layer);
    free(reader->transposed);
}
