/* Products with a few rows of x, which are bound by reading the weights.
 *
 * A wave walks along four rows of the weights, 16 bytes of each per lane, so each load of x serves
 * four outputs. Codes become 16-bit values by byte permutes from a table in registers, packed dot
 * products add them up in f32, and the scale is applied once per chunk. There is no shared memory
 * and no barrier. Packed weights get a scale for each half of a chunk, and their zero points are
 * applied with it, to the sum of x. */
#ifndef KBIT_HIP_DOT_H
#define KBIT_HIP_DOT_H

#include "backends/gpu/kernels/groups.h"
#include "backends/gpu/kernels/int8_product.h"
#include "backends/gpu/kernels/packed.h"
#include "backends/gpu/kernels/reduce.h"
#include "backends/hip/kernels/isa.h"

#define DOT_COLUMNS (WAVES * DOT_WAVE_COLUMNS) /* of a group */
#define DOT_SUMS (DOT_BATCH * DOT_WAVE_COLUMNS)

/* Selectors for pick_bytes. */
#define EVEN_BYTES 0x06040200U
#define ODD_BYTES 0x07050301U
#define INTERLEAVE_FIRST 0x05010400U
#define INTERLEAVE_LAST 0x07030602U

/* The low and the high bytes of the 16 code values. */
typedef struct {
    uint32_t low[4], high[4];
} byte_tables;

KB_FN byte_tables make_byte_tables(int dtype, const weight_params *weight) {
    byte_tables tables;
    KB_UNROLL
    for (int i = 0; i < 4; i++) {
        const float *values = weight->values + 4 * i;
        const uint32_t first = narrow_pair(dtype, values[0], values[1]);
        const uint32_t last = narrow_pair(dtype, values[2], values[3]);
        tables.low[i] = pick_bytes(first, last, EVEN_BYTES);
        tables.high[i] = pick_bytes(first, last, ODD_BYTES);
    }
    return tables;
}

/* Looks up the low nibble of each byte: three bits within each half of the table, then one. */
KB_FN uint32_t look_up_bytes(const uint32_t *table, uint32_t codes) {
    const uint32_t within = codes & 0x07070707U;
    return pick_bytes(pick_bytes(table[0], table[1], within),
                      pick_bytes(table[2], table[3], within),
                      (codes >> 1 & 0x04040404U) | 0x03020100U);
}

/* Eight codes as four pairs of unscaled values. */
KB_FN void decode_pairs(const byte_tables *tables, uint32_t word, uint32_t *pairs) {
    KB_UNROLL
    for (int part = 0; part < 2; part++) {
        const uint32_t codes =
            pick_bytes(word >> 4, word, part ? INTERLEAVE_LAST : INTERLEAVE_FIRST);
        const uint32_t low = look_up_bytes(tables->low, codes);
        const uint32_t high = look_up_bytes(tables->high, codes);
        pairs[2 * part] = pick_bytes(low, high, INTERLEAVE_FIRST);
        pairs[2 * part + 1] = pick_bytes(low, high, INTERLEAVE_LAST);
    }
}

/* Adds up each of `count` sums over the wave, and gives lane i the ith. */
KB_FN uint32_t reduce_to_lanes(int operation, const uint32_t *sums, int count) {
    uint32_t own = 0;
    KB_UNROLL
    for (int i = 0; i < count; i++) {
        const uint32_t of_team = reduce_in_team(operation, sums[i], GPU_TEAM);
        own = lane_id() % GPU_TEAM == (uint32_t)i ? of_team : own;
    }
    KB_UNROLL
    for (uint32_t mask = GPU_TEAM; mask < WAVE; mask *= 2)
        own = combine(operation, own, shuffle_xor(own, mask));
    return own;
}

/* A lane's chunk of each of the wave's rows, and the scales of its halves. */
typedef struct {
    u32x4 codes[DOT_WAVE_COLUMNS];
    block_scale scales[2 * DOT_WAVE_COLUMNS];
} dot_weights;

KB_FN dot_weights load_dot_weights(const matmul_params *p, bool packed, const int64_t *weight_rows,
                                   float offset, uint32_t k) {
    const weight_params *weight = &p->weight;
    dot_weights loaded;
    KB_UNROLL
    for (int c = 0; c < DOT_WAVE_COLUMNS; c++)
        loaded.codes[c] =
            *(KB_GLOBAL const u32x4 *)(weight->codes + (weight_rows[c] * p->ld_w >> 1) + k / 2);
    if (!packed) {
        KB_UNROLL
        for (int c = 0; c < DOT_WAVE_COLUMNS; c++)
            loaded.scales[c].scale =
                weight_scale(weight, offset, (weight_rows[c] * p->ld_w + k) >> weight->block_shift);
        return loaded;
    }
    int64_t rows[2 * DOT_WAVE_COLUMNS];
    uint32_t blocks[2 * DOT_WAVE_COLUMNS];
    KB_UNROLL
    for (int i = 0; i < 2 * DOT_WAVE_COLUMNS; i++) {
        rows[i] = weight_rows[i % DOT_WAVE_COLUMNS];
        blocks[i] = block_of_run(weight, k + i / DOT_WAVE_COLUMNS * CHUNK_CODES / 2);
    }
    load_block_scales(weight, 2 * DOT_WAVE_COLUMNS, rows, blocks, loaded.scales);
    return loaded;
}

/* One part of the chunks, with one scale: all of a flat chunk, or half of a packed one. */
KB_FN void dot_part(const matmul_params *p, int dtype, bool packed, int batch,
                    const byte_tables *tables, KB_GLOBAL const uint16_t *const *x,
                    const dot_weights *weights, uint32_t k, int part, uint32_t *sums) {
    const int words = packed ? 2 : 4;
    const uint32_t ones = dtype == GPU_F16 ? 0x3c003c00U : 0x3f803f80U;
    float unscaled[DOT_SUMS] = {0.0F};
    float x_sums[DOT_BATCH] = {0.0F};
    KB_UNROLL
    for (int word = part * words; word < (part + 1) * words; word++) {
        uint32_t pairs[DOT_WAVE_COLUMNS][4];
        KB_UNROLL
        for (int c = 0; c < DOT_WAVE_COLUMNS; c++)
            decode_pairs(tables, high_nibble_first(&p->weight, chunk_word(weights->codes[c], word)),
                         pairs[c]);
        KB_UNROLL
        for (int r = 0; r < batch; r++) {
            const u32x4 inputs = ((KB_GLOBAL const u32x4 *)(x[r] + k))[word];
            KB_UNROLL
            for (int i = 0; i < 4 * DOT_WAVE_COLUMNS; i++) {
                float *sum = &unscaled[r * DOT_WAVE_COLUMNS + i / 4];
                *sum = dot2(dtype, chunk_word(inputs, i % 4), pairs[i / 4][i % 4], *sum);
            }
            KB_UNROLL
            for (int i = 0; i < 4 && packed; i++)
                x_sums[r] = dot2(dtype, chunk_word(inputs, i), ones, x_sums[r]);
        }
    }
    KB_UNROLL
    for (int i = 0; i < batch * DOT_WAVE_COLUMNS; i++) {
        const block_scale scale = weights->scales[part * DOT_WAVE_COLUMNS + i % DOT_WAVE_COLUMNS];
        if (packed)
            unscaled[i] = f32_fma(x_sums[i / DOT_WAVE_COLUMNS], -zero_of(scale), unscaled[i]);
        sums[i] = f32_bits(f32_fma(unscaled[i], scale.scale, f32_from_bits(sums[i])));
    }
}

/* Rows and columns past the end repeat the last one, and are not stored. */
KB_FN void dot_product4(const matmul_params *p, int dtype, bool packed, int batch) {
    const byte_tables tables = make_byte_tables(dtype, &p->weight);
    const float offset = weight_offset(&p->weight);
    const uint32_t slots = (uint32_t)ROW_TILE_SLOTS(p, batch);
    const row_tile rows = find_row_tile(p, group_id() % slots, batch);
    const int64_t column =
        (int64_t)(group_id() / slots) * DOT_COLUMNS + wave_id() * DOT_WAVE_COLUMNS;
    if (!rows.count)
        return;
    KB_GLOBAL const uint16_t *x[DOT_BATCH];
    int64_t weight_rows[DOT_WAVE_COLUMNS];
    KB_UNROLL
    for (int r = 0; r < batch; r++)
        x[r] =
            (KB_GLOBAL const uint16_t *)p->x + (rows.first + min_i64(r, rows.count - 1)) * p->ld_x;
    KB_UNROLL
    for (int c = 0; c < DOT_WAVE_COLUMNS; c++)
        weight_rows[c] = rows.group * p->width + min_i64(column + c, p->width - 1);

    uint32_t sums[DOT_SUMS] = {0};
    for (uint32_t k = lane_id() * CHUNK_CODES; k < (uint32_t)p->k; k += WAVE * CHUNK_CODES) {
        const dot_weights weights = load_dot_weights(p, packed, weight_rows, offset, k);
        KB_UNROLL
        for (int part = 0; part <= packed; part++)
            dot_part(p, dtype, packed, batch, &tables, x, &weights, k, part, sums);
    }
    const uint32_t sum = reduce_to_lanes(REDUCE_ADD_FLOAT, sums, batch * DOT_WAVE_COLUMNS);
    const int r = (int)(lane_id() / DOT_WAVE_COLUMNS);
    const int64_t c = column + lane_id() % DOT_WAVE_COLUMNS;
    if (r < rows.count && c < p->width)
        store_output(p, rows.group, rows.first + r, c, f32_from_bits(sum));
}

#define DOT_KERNEL(name, dtype, packed, batch)                                                     \
    KB_KERNEL(name, matmul_params, 2) {                                                            \
        dot_product4(&p, dtype, packed, batch);                                                    \
    }
#define DOT_KERNELS(name, batch)                                                                   \
    DOT_KERNEL(name##_f16, GPU_F16, false, batch)                                                  \
    DOT_KERNEL(name##_bf16, GPU_BF16, false, batch)                                                \
    DOT_KERNEL(name##_packed_f16, GPU_F16, true, batch)                                            \
    DOT_KERNEL(name##_packed_bf16, GPU_BF16, true, batch)
DOT_KERNELS(dot_single, 1)
DOT_KERNELS(dot_batch, DOT_BATCH)

KB_KERNEL(dot_int8, int8_product_params, 2) {
    const uint32_t slots = (uint32_t)divide_up(p.m, DOT_BATCH);
    const int64_t row = group_id() % slots * DOT_BATCH;
    const int64_t column =
        (int64_t)(group_id() / slots) * DOT_COLUMNS + wave_id() * DOT_WAVE_COLUMNS;
    uint32_t sums[DOT_SUMS] = {0};
    for (uint32_t k = lane_id() * CHUNK_BYTES; k < (uint32_t)p.k; k += WAVE * CHUNK_BYTES) {
        u32x4 w[DOT_WAVE_COLUMNS];
        KB_UNROLL
        for (int c = 0; c < DOT_WAVE_COLUMNS; c++)
            w[c] = *(KB_GLOBAL const u32x4 *)(p.w + min_i64(column + c, p.n - 1) * p.ld_w + k);
        KB_UNROLL
        for (int r = 0; r < DOT_BATCH; r++) {
            const u32x4 x =
                *(KB_GLOBAL const u32x4 *)(p.x_codes + min_i64(row + r, p.m - 1) * p.ld_codes + k);
            KB_UNROLL
            for (int i = 0; i < 4 * DOT_WAVE_COLUMNS; i++) {
                uint32_t *sum = &sums[r * DOT_WAVE_COLUMNS + i / 4];
                *sum = (uint32_t)dot4(chunk_word(x, i % 4), chunk_word(w[i / 4], i % 4),
                                      (int32_t)*sum);
            }
        }
    }
    const uint32_t sum = reduce_to_lanes(REDUCE_ADD_INT, sums, DOT_SUMS);
    const int64_t r = row + lane_id() / DOT_WAVE_COLUMNS;
    const int64_t c = column + lane_id() % DOT_WAVE_COLUMNS;
    if (lane_id() < DOT_SUMS && r < p.m && c < p.n)
        store_int8_sum(&p, r, c, (int32_t)sum);
}

#endif
