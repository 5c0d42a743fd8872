/* The low-rank term, for products whose own kernel cannot take it as more of K. */
#include "backends/cpu/product/product.h"

enum { TERMS = MAX_LANES };

/* rows[term][column] = up[column][term], from the given corner. */
static void fetch_terms(const cpu_kernels *kernels, float rows[TERMS][BLEND_COLUMNS],
                        const cpu_operand *up, int64_t column, int64_t columns, int64_t term,
                        int64_t terms) {
    if (up->transposed) {
        for (int64_t i = 0; i < terms; i++)
            kernels->values.widen(rows[i],
                                  input_at(up->data, up->dtype, (term + i) * up->stride + column),
                                  up->dtype, columns);
        return;
    }
    /* The next columns are usually this thread's too. */
    for (int64_t i = 0; i < columns; i++)
        prefetch_at(up->data,
                    ((column + columns + i) * up->stride + term) * dtype_bytes(up->dtype));
    float stored[BLEND_COLUMNS * TERMS];
    const int64_t run = up->stride == terms ? columns : 1;
    for (int64_t i = 0; i < columns; i += run)
        kernels->values.widen(stored + i * terms,
                              input_at(up->data, up->dtype, (column + i) * up->stride + term),
                              up->dtype, run * terms);
    kernels->values.transpose(rows, BLEND_COLUMNS, stored, terms, columns, terms);
}

void cpu_add_low_rank(const cpu_kernels *kernels, const cpu_product *product,
                      const cpu_sums *sums) {
    if (product->rank == 0)
        return;
    const cpu_operand *low = &product->low;
    float rows[TERMS][BLEND_COLUMNS] = {{0}};
    for (int64_t at = 0; at < sums->columns; at += BLEND_COLUMNS) {
        const int64_t columns = min64(BLEND_COLUMNS, sums->columns - at);
        for (int64_t term = 0; term < product->rank; term += TERMS) {
            const int64_t terms = min64(TERMS, product->rank - term);
            fetch_terms(kernels, rows, &product->up, sums->column + at, columns, term, terms);
            for (int64_t row = 0; row < sums->rows; row++) {
                float buffer[TERMS];
                kernels->product.add_blend((float *)sums->values + row * sums->stride + at, columns,
                                           (const float(*)[BLEND_COLUMNS])rows,
                                           as_f32(kernels, buffer, low->data, low->dtype,
                                                  (sums->row + row) * low->stride + term, terms),
                                           terms);
            }
        }
    }
}
