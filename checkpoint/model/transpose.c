#include "checkpoint/model/transpose.h"

#include "checkpoint/model/derived.h"

kbit_status read_transposed(const kbit_checkpoint *model, const stored_tensor *tensor,
                            kbit_dtype dtype, void **values) {
    const int64_t rows = tensor->count ? tensor->shape[tensor->rank - 2] : 0;
    const int64_t columns = tensor->count ? tensor->shape[tensor->rank - 1] : 0;
    const int64_t step = (int64_t)smaller(rows_per_chunk(columns), rows);
    const size_t size = kbit_dtype_size(dtype);
    char *whole = malloc(tensor->count * size + 1);
    void *panel = malloc(step * columns * size + 1);
    kbit_status status = whole && panel ? KBIT_OK : OUT_OF_MEMORY();
    for (int64_t start = 0; start < tensor->count; start += rows * columns) {
        for (int64_t row = 0; status == KBIT_OK && row < rows; row += step) {
            const int64_t count = (int64_t)smaller(step, rows - row);
            status = model_read_values(model, tensor, start + row * columns, count * columns, dtype,
                                       panel);
            if (status == KBIT_OK)
                transpose_window(whole + (start + row) * size, rows, panel, columns, count, columns,
                                 size);
        }
    }
    free(panel);
    if (status != KBIT_OK)
        free(whole);
    *values = status == KBIT_OK ? whole : NULL;
    return status;
}
