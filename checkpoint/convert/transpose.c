#include "checkpoint/convert/transpose.h"

#include "checkpoint/model/derived.h"

void transpose_values(void *dst, int64_t dst_columns, const void *src, int64_t rows,
                      int64_t columns, kbit_dtype dtype) {
    transpose_window(dst, dst_columns, src, columns, rows, columns, dtype);
}

kbit_status read_transposed(const kbit_checkpoint *model, const stored_tensor *matrix,
                            kbit_dtype dtype, void **values) {
    const int64_t rows = matrix->count ? matrix->shape[0] : 0;
    const int64_t columns = matrix->count ? matrix->shape[1] : 0;
    const int64_t step = (int64_t)smaller(rows_per_chunk(columns), rows);
    const size_t size = kbit_dtype_size(dtype);
    char *whole = malloc(matrix->count * size + 1);
    void *panel = malloc(step * columns * size + 1);
    kbit_status status = whole && panel ? KBIT_OK : OUT_OF_MEMORY();
    for (int64_t row = 0; status == KBIT_OK && row < rows; row += step) {
        const int64_t count = (int64_t)smaller(step, rows - row);
        status = model_read_values(model, matrix, row * columns, count * columns, dtype, panel);
        if (status == KBIT_OK)
            transpose_values(whole + row * size, rows, panel, count, columns, dtype);
    }
    free(panel);
    if (status != KBIT_OK)
        free(whole);
    *values = status == KBIT_OK ? whole : NULL;
    return status;
}
