/* gather_columns, as a product whose `dense` holds each group's order in place of its weights.
 *
 * A group takes a row. It copies the row to shared memory, if it fits, where scattered reads are
 * cheap; and each thread gathers the values of one 16-byte store. */
#ifndef KBIT_GPU_GATHER_H
#define KBIT_GPU_GATHER_H

#include "backends/gpu/kernels/groups.h"

#define GATHER_CHUNKS 2048

KB_FN uint32_t gathered_bits(KB_GLOBAL const uint8_t *x, KB_LOCAL const u32x4 *copy, bool is_copied,
                             int size, uint32_t column) {
    if (size == 4)
        return is_copied ? ((KB_LOCAL const uint32_t *)copy)[column]
                         : ((KB_GLOBAL const uint32_t *)x)[column];
    return is_copied ? ((KB_LOCAL const uint16_t *)copy)[column]
                     : ((KB_GLOBAL const uint16_t *)x)[column];
}

KB_FN void gather_row(const matmul_params *p, int size, row_tile row, KB_LOCAL u32x4 *copy) {
    KB_GLOBAL const uint8_t *x = (KB_GLOBAL const uint8_t *)p->x + row.first * p->ld_x * size;
    KB_GLOBAL uint8_t *y = (KB_GLOBAL uint8_t *)p->y + row.first * p->ld_y * size;
    KB_GLOBAL const uint8_t *order = (KB_GLOBAL const uint8_t *)p->dense + 4 * row.group * p->width;
    const int64_t bytes = p->width * size;
    const bool is_copied = bytes <= 16 * GATHER_CHUNKS;
    if (is_copied) {
        group_barrier();
        for (uint32_t at = 16 * thread_id(); at < bytes; at += 16 * GPU_GROUP)
            copy[at / 16] = load_chunk(x + at, (int)(bytes - at));
        group_barrier();
    }
    const uint32_t last = (uint32_t)min_i64(p->width - 1, 0x7fffffff);
    for (int64_t at = 16 * thread_id(); at < bytes; at += 16 * GPU_GROUP) {
        const int valid = valid_part(bytes - at, 16);
        const raw8 columns = load_raw8(GPU_F32, order, at / size, valid / size);
        uint32_t words[4] = {0, 0, 0, 0};
        KB_UNROLL
        for (int i = 0; i < 16 / size; i++) {
            const uint32_t column = chunk_word(i < 4 ? columns.low : columns.high, i % 4);
            words[i * size / 4] |= gathered_bits(x, copy, is_copied, size, min_u32(column, last))
                                   << (i * size % 4 * 8);
        }
        store_chunk(y + at, valid, make_chunk(words[0], words[1], words[2], words[3]));
    }
}

KB_KERNEL(gather_columns, matmul_params, 2) {
    KB_SHARED u32x4 copy[GATHER_CHUNKS];
    wait_for_inputs();
    for (int64_t slot = group_id(); slot < p.m; slot += group_count()) {
        const row_tile row = find_row_tile(&p, slot, 1);
        if (row.count && p.dtype == GPU_F32)
            gather_row(&p, 4, row, copy);
        else if (row.count)
            gather_row(&p, 2, row, copy);
    }
}

#endif
