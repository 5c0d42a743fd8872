#include "checkpoint/model/derived.h"

/* Rows that move together, so that whole cache lines are written. */
enum { BAND_ROWS = 32 };

stored_tensor derived_tensor(const stored_tensor *origin, const char *name, kbit_dtype dtype,
                             int64_t *shape, int rank, const derivation *reader) {
    static const char *const types[] = {
        [KBIT_F32] = "F32", [KBIT_F16] = "F16", [KBIT_BF16] = "BF16"};
    int64_t count = 1;
    for (int i = 0; i < rank; i++)
        count *= shape[i];
    return (stored_tensor){.shape = shape,
                           .name = name,
                           .type = types[dtype],
                           .count = count,
                           .offset = origin->offset,
                           .bytes = count * kbit_dtype_size(dtype),
                           .dtype = dtype,
                           .rank = rank,
                           .shard = origin->shard,
                           .module = -1,
                           .derived = reader};
}

static kbit_status read_within_row(const stored_tensor *tensor, int64_t first, int64_t count,
                                   kbit_dtype dtype, void *dst) {
    const int64_t columns = tensor->shape[tensor->rank - 1];
    const size_t size = kbit_dtype_size(dtype);
    char *row = malloc(columns * size);
    if (!row)
        return OUT_OF_MEMORY();
    const kbit_status status =
        tensor->derived->read_rows(tensor->derived, first / columns, 1, dtype, row);
    if (status == KBIT_OK)
        memcpy(dst, row + first % columns * size, count * size);
    free(row);
    return status;
}

kbit_status derived_read_values(const stored_tensor *tensor, int64_t first, int64_t count,
                                kbit_dtype dtype, void *dst) {
    for (int64_t done = 0, part; done < count; done += part) {
        const int64_t columns = tensor->shape[tensor->rank - 1];
        const int64_t column = (first + done) % columns;
        const int64_t rows = column ? 0 : (count - done) / columns;
        void *at = (char *)dst + done * kbit_dtype_size(dtype);
        part = rows ? rows * columns : (int64_t)smaller(count - done, columns - column);
        TRY(rows ? tensor->derived->read_rows(tensor->derived, (first + done) / columns, rows,
                                              dtype, at)
                 : read_within_row(tensor, first + done, part, dtype, at));
    }
    return KBIT_OK;
}

static inline void transpose_sized(char *dst, int64_t dst_stride, const char *src,
                                   int64_t src_stride, int64_t rows, int64_t columns, size_t size) {
    for (int64_t band = 0; band < rows; band += BAND_ROWS) {
        const int64_t end = (int64_t)smaller(rows, band + BAND_ROWS);
        for (int64_t column = 0; column < columns; column++)
            for (int64_t row = band; row < end; row++)
                memcpy(dst + (column * dst_stride + row) * size,
                       src + (row * src_stride + column) * size, size);
    }
}

void transpose_window(void *dst, int64_t dst_stride, const void *src, int64_t src_stride,
                      int64_t rows, int64_t columns, size_t size) {
    if (size == sizeof(float))
        transpose_sized(dst, dst_stride, src, src_stride, rows, columns, sizeof(float));
    else if (size == sizeof(uint16_t))
        transpose_sized(dst, dst_stride, src, src_stride, rows, columns, sizeof(uint16_t));
    else
        transpose_sized(dst, dst_stride, src, src_stride, rows, columns, 1);
}
