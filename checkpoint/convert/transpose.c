#include "checkpoint/convert/transpose.h"

/* Rows that move together, so that whole cache lines are written. */
enum { BAND_ROWS = 32 };

static inline void transpose_sized(char *dst, int64_t dst_columns, const char *src, int64_t rows,
                                   int64_t columns, size_t size) {
    for (int64_t band = 0; band < rows; band += BAND_ROWS) {
        const int64_t end = (int64_t)smaller(rows, band + BAND_ROWS);
        for (int64_t column = 0; column < columns; column++)
            for (int64_t row = band; row < end; row++)
                memcpy(dst + (column * dst_columns + row) * size,
                       src + (row * columns + column) * size, size);
    }
}

void transpose_values(void *dst, int64_t dst_columns, const void *src, int64_t rows,
                      int64_t columns, kbit_dtype dtype) {
    if (dtype == KBIT_F32)
        transpose_sized(dst, dst_columns, src, rows, columns, sizeof(float));
    else
        transpose_sized(dst, dst_columns, src, rows, columns, sizeof(uint16_t));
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
