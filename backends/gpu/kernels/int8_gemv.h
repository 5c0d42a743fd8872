/* The int8 product for a few rows of x, where the rows of both operands are whole words of 8 codes.
 *
 * A group makes INT8_GEMV_WIDTH columns for a batch of rows. Its lanes split K, and each keeps the
 * sums of four columns. The weights go straight to registers, and x through shared memory. */
#ifndef KBIT_GPU_INT8_GEMV_H
#define KBIT_GPU_INT8_GEMV_H

#include "backends/gpu/kernels/int8_product.h"

#define INT8_GEMV_COLUMNS 4 /* of a thread */
#define INT8_GEMV_LANES (GPU_GROUP * INT8_GEMV_COLUMNS / INT8_GEMV_WIDTH)
/* A thread loads so many words of each panel of x. With more, Intel's compiler would spill. */
#define INT8_GEMV_LOADS 4
#define INT8_GEMV_PANEL_WORDS(batch) (INT8_GEMV_LOADS * GPU_GROUP / (batch))
#define INT8_GEMV_MOST_STEPS (GPU_GROUP / INT8_GEMV_LANES)

/* What a group shares for one row of x: a panel of it, and at the end each lane's sum for each
 * column. The spare chunk keeps columns in different banks. */
typedef union {
    uint64_t panel[GPU_GROUP];
    int32_t sums[INT8_GEMV_WIDTH][INT8_GEMV_LANES + 4];
    u32x4 chunks[INT8_GEMV_WIDTH][INT8_GEMV_LANES / 4 + 1];
} int8_gemv_row;

KB_FN uint64_t int8_word_if(bool inside, KB_GLOBAL const int8_t *codes, int word) {
    return inside ? ((KB_GLOBAL const uint64_t *)codes)[word] : 0;
}

/* The panel that starts at `k`. Past the last column it repeats that one, which is not stored. */
KB_FN void add_int8_panel(const int8_product_params *p, int batch, int64_t row, int64_t column,
                          uint32_t k, KB_LOCAL int8_gemv_row *shared, int32_t *sums) {
    const uint32_t thread = thread_id();
    const uint32_t lane = thread % INT8_GEMV_LANES;
    const uint32_t words = ((uint32_t)p->k - k) / 8;
    const int steps = INT8_GEMV_PANEL_WORDS(batch) / INT8_GEMV_LANES;
    const uint32_t x_word = thread % INT8_GEMV_PANEL_WORDS(batch);
    const uint32_t x_row = thread / INT8_GEMV_PANEL_WORDS(batch) * INT8_GEMV_LOADS;
    const int rows = x_word < words ? valid_part(p->m - row - x_row, INT8_GEMV_LOADS) : 0;
    uint64_t x[INT8_GEMV_LOADS];
    uint64_t w[INT8_GEMV_COLUMNS][INT8_GEMV_MOST_STEPS];
    KB_GLOBAL const int8_t *codes = p->x_codes + (row + x_row) * p->ld_codes + (k + 8 * x_word);
    KB_UNROLL
    for (int r = 0; r < INT8_GEMV_LOADS; r++, codes += p->ld_codes)
        x[r] = int8_word_if(r < rows, codes, 0);
    KB_UNROLL
    for (int c = 0; c < INT8_GEMV_COLUMNS; c++) {
        const int64_t own = column + thread / INT8_GEMV_LANES * INT8_GEMV_COLUMNS + c;
        codes = p->w + min_i64(own, p->n - 1) * p->ld_w + (k + 8 * lane);
        KB_UNROLL
        for (int step = 0; step < steps; step++)
            w[c][step] =
                int8_word_if(step * INT8_GEMV_LANES + lane < words, codes, step * INT8_GEMV_LANES);
    }
    group_barrier();
    KB_UNROLL
    for (int r = 0; r < INT8_GEMV_LOADS; r++)
        shared[x_row + r].panel[x_word] = x[r];
    group_barrier();
    KB_UNROLL
    for (int i = 0; i < steps * batch; i++) {
        const int step = i / batch;
        const uint64_t word = shared[i % batch].panel[step * INT8_GEMV_LANES + lane];
        KB_UNROLL
        for (int c = 0; c < INT8_GEMV_COLUMNS; c++) {
            int32_t *sum = &sums[i % batch * INT8_GEMV_COLUMNS + c];
            *sum = dot4((uint32_t)word, (uint32_t)w[c][step], *sum);
            *sum = dot4((uint32_t)(word >> 32), (uint32_t)(w[c][step] >> 32), *sum);
        }
    }
}

KB_FN void multiply_int8_batch(const int8_product_params *p, int batch, int64_t row, int64_t column,
                               KB_LOCAL int8_gemv_row *shared) {
    const uint32_t thread = thread_id();
    int32_t sums[INT8_GEMV_MOST_BATCH * INT8_GEMV_COLUMNS] = {0};
    KB_NO_UNROLL
    for (uint32_t k = 0; k < (uint32_t)p->k; k += 8 * INT8_GEMV_PANEL_WORDS(batch))
        add_int8_panel(p, batch, row, column, k, shared, sums);
    group_barrier();
    const uint32_t first = thread / INT8_GEMV_LANES * INT8_GEMV_COLUMNS;
    KB_UNROLL
    for (int i = 0; i < batch * INT8_GEMV_COLUMNS; i++)
        shared[i / INT8_GEMV_COLUMNS]
            .sums[first + i % INT8_GEMV_COLUMNS][thread % INT8_GEMV_LANES] = sums[i];
    group_barrier();
    const uint32_t r = thread / INT8_GEMV_WIDTH;
    const uint32_t c = thread % INT8_GEMV_WIDTH;
    if ((int)r >= batch || row + r >= p->m || column + c >= p->n)
        return;
    uint32_t sum = 0;
    KB_UNROLL_4
    for (int i = 0; i < INT8_GEMV_LANES / 4; i++) {
        const u32x4 chunk = shared[r].chunks[c][i];
        sum += chunk.x + chunk.y + chunk.z + chunk.w;
    }
    store_int8_sum(p, row + r, column + c, (int32_t)sum);
}

/* Neighbouring groups take the same weights, so that all but one find them in the cache. */
#define INT8_GEMV_KERNEL(batch)                                                                    \
    KB_KERNEL(int8_gemv_m##batch, int8_product_params, 3) {                                        \
        KB_SHARED int8_gemv_row shared[batch];                                                     \
        wait_for_inputs();                                                                         \
        const uint32_t slots = (uint32_t)divide_up(p.m, batch);                                    \
        const uint32_t tiles = slots * (uint32_t)divide_up(p.n, INT8_GEMV_WIDTH);                  \
        for (uint32_t tile = group_id(); tile < tiles; tile += group_count())                      \
            multiply_int8_batch(&p, batch, (int64_t)(tile % slots) * (batch),                      \
                                (int64_t)(tile / slots) * INT8_GEMV_WIDTH, shared);                \
    }
INT8_GEMV_KERNEL(4)
INT8_GEMV_KERNEL(8)

#endif
