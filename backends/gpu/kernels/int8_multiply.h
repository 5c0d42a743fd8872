/* int8 products with four-way dot products.
 *
 * int8_tile: a group stages 64 x 64 slices of both operands in shared memory, and each thread keeps
 * 4 x 4 sums. int8_linear_direct needs no workspace: every group finds the outlier columns for
 * itself and quantizes a row of x into shared memory, so it suits only a few rows. */
#include "backends/gpu/kernels/int8_codec.h"
#include "backends/gpu/kernels/int8_product.h"

#define INT8_TILE_WORDS 16 /* of four codes, along K */

typedef struct {
    uint32_t x[INT8_TILE_WORDS][MATMUL_TILE + 4];
    uint32_t w[INT8_TILE_WORDS][MATMUL_TILE + 4];
} int8_tile_shared;

KB_FN u32x4 load_slice_codes(KB_GLOBAL const int8_t *codes, int64_t ld, int64_t first_row,
                             int64_t rows, int64_t k, int64_t k_end) {
    const int64_t row = first_row + thread_id() / 4;
    const int64_t at = k + thread_id() % 4 * 16;
    return load_chunk((KB_GLOBAL const uint8_t *)codes + row * ld + at,
                      row < rows ? valid_part(k_end - at, 16) : 0);
}

KB_FN void multiply_int8_tile(const int8_product_params *p, KB_LOCAL int8_tile_shared *shared,
                              int64_t row, int64_t column) {
    const uint32_t thread = thread_id();
    int32_t sums[16];
    KB_UNROLL
    for (int i = 0; i < 16; i++)
        sums[i] = 0;
    for (int64_t k = 0; k < p->k; k += 4 * INT8_TILE_WORDS) {
        const u32x4 x_codes = load_slice_codes(p->x_codes, p->ld_codes, row, p->m, k, p->k);
        const u32x4 w_codes = load_slice_codes(p->w, p->ld_w, column, p->n, k, p->k);
        group_barrier();
        KB_UNROLL
        for (int i = 0; i < 4; i++) {
            shared->x[thread % 4 * 4 + i][thread / 4] = chunk_word(x_codes, i);
            shared->w[thread % 4 * 4 + i][thread / 4] = chunk_word(w_codes, i);
        }
        group_barrier();
        KB_UNROLL_4
        for (int word = 0; word < INT8_TILE_WORDS; word++) {
            const u32x4 x = *(KB_LOCAL const u32x4 *)&shared->x[word][thread / 16 * 4];
            const u32x4 w = *(KB_LOCAL const u32x4 *)&shared->w[word][thread % 16 * 4];
            KB_UNROLL
            for (int i = 0; i < 16; i++)
                sums[i] = dot4(chunk_word(x, i / 4), chunk_word(w, i % 4), sums[i]);
        }
    }
    /* Shifting the sums down keeps this loop rolled and them in registers. */
    KB_NO_UNROLL
    for (int i = 0; i < 16; i++) {
        const int64_t r = row + thread / 16 * 4 + i / 4;
        const int64_t c = column + thread % 16 * 4 + i % 4;
        if (r < p->m && c < p->n)
            store_int8_sum(p, r, c, sums[0]);
        KB_UNROLL
        for (int j = 0; j < 15; j++)
            sums[j] = sums[j + 1];
    }
}

KB_KERNEL(int8_tile, int8_product_params, 2) {
    KB_SHARED int8_tile_shared shared;
    wait_for_inputs();
    const int64_t slots = divide_up(p.m, MATMUL_TILE);
    const int64_t tiles = slots * divide_up(p.n, MATMUL_TILE);
    for (int64_t tile = group_id(); tile < tiles; tile += group_count())
        multiply_int8_tile(&p, &shared, tile % slots * MATMUL_TILE, tile / slots * MATMUL_TILE);
}

KB_FN void rescale_run(const int8_product_params *p, int64_t row, int64_t column) {
    const int valid = valid_part(p->n - column, 8);
    const raw8 sums = load_raw8(GPU_F32, p->product, row * p->ld_product + column, valid);
    const float x_absmax = p->x_absmax[row];
    float w_absmax[8];
    float biases[8] = {0};
    load8(GPU_F32, p->w_absmax, column, valid, w_absmax);
    if (p->bias)
        load8(p->dtype, p->bias, column, valid, biases);
    float values[8];
    KB_UNROLL
    for (int i = 0; i < 8; i++) {
        const int32_t sum = (int32_t)chunk_word(i < 4 ? sums.low : sums.high, i % 4);
        values[i] =
            int8_output(int8_column_with(w_absmax[i], biases[i]), int8_row_scaled(sum, x_absmax));
    }
    store8(p->dtype, p->y, row * p->ld_y + column, valid, values);
}

KB_KERNEL(int8_rescale, int8_product_params, GPU_CODEC_RESIDENT) {
    wait_for_inputs();
    const int64_t strips = divide_up(p.n, INT8_STRIP);
    for (int64_t tile = group_id(); tile < p.m * strips; tile += group_count()) {
        const int64_t row = tile / strips;
        const int64_t column = (tile - row * strips) * INT8_STRIP + 8 * thread_id();
        if (column < p.n)
            rescale_run(&p, row, column);
    }
}

#define DIRECT_TEAM_WIDTH (INT8_DIRECT_WIDTH / GPU_TEAMS)

typedef struct {
    uint64_t codes[INT8_STRIP / 8];
    uint8_t outlier_bits[INT8_MAX_K / 8];
    uint32_t scratch[GPU_TEAMS];
} direct_shared;

/* Between a byte per flag and a bit per flag. */
KB_FN uint32_t gather_flags(uint64_t bytes) {
    return (uint32_t)(bytes * 0x0102040810204080UL >> 56);
}

KB_FN uint64_t spread_flags(uint32_t bits) {
    const uint64_t kept = bits * 0x0101010101010101UL & 0x8040201008040201UL;
    return (kept + 0x7f7f7f7f7f7f7f7fUL) >> 7 & 0x0101010101010101UL;
}

/* Adds one strip of the row, whose codes are in shared memory, to this lane's sums. */
KB_FN void accumulate_strip(const int8_product_params *p, KB_LOCAL const direct_shared *shared,
                            int64_t row, int64_t column, int64_t start, int32_t *sums,
                            float *outlier_sums) {
    const int64_t end = min_i64(start + INT8_STRIP, p->k);
    for (int64_t k = start + 8 * (thread_id() % GPU_TEAM); k < end; k += 8 * GPU_TEAM) {
        const uint64_t x = shared->codes[(k - start) / 8];
        uint64_t w[DIRECT_TEAM_WIDTH];
        KB_UNROLL
        for (int c = 0; c < DIRECT_TEAM_WIDTH; c++)
            w[c] = load_word((KB_GLOBAL const uint8_t *)p->w +
                                 min_i64(column + c, p->n - 1) * p->ld_w + k,
                             valid_part(end - k, 8), 8);
        KB_UNROLL
        for (int c = 0; c < DIRECT_TEAM_WIDTH; c++)
            sums[c] = dot4((uint32_t)x, (uint32_t)w[c],
                           dot4((uint32_t)(x >> 32), (uint32_t)(w[c] >> 32), sums[c]));
        const uint32_t bits = shared->outlier_bits[k / 8];
        for (int i = 0; bits >> i; i++) {
            if (!(bits >> i & 1U))
                continue;
            const float value = load_value(p->dtype, p->x, row * p->ld_x + k + i);
            KB_UNROLL
            for (int c = 0; c < DIRECT_TEAM_WIDTH; c++)
                outlier_sums[c] = f32_fma(value, (float)(int8_t)(w[c] >> (8 * i)), outlier_sums[c]);
        }
    }
}

KB_FN void multiply_row_directly(const int8_product_params *p, KB_LOCAL direct_shared *shared,
                                 int64_t row, int64_t column) {
    const float absmax =
        row_absmax(p->dtype, p->x, row * p->ld_x, p->k, p->threshold, shared->scratch);
    int32_t sums[DIRECT_TEAM_WIDTH];
    float outlier_sums[DIRECT_TEAM_WIDTH];
    KB_UNROLL
    for (int c = 0; c < DIRECT_TEAM_WIDTH; c++) {
        sums[c] = 0;
        outlier_sums[c] = 0.0F;
    }
    for (int64_t start = 0; start < p->k; start += INT8_STRIP) {
        const int64_t k = start + 8 * thread_id();
        float values[8];
        load8(p->dtype, p->x, row * p->ld_x + k, valid_part(p->k - k, 8), values);
        const uint64_t flags = k < p->k ? spread_flags(shared->outlier_bits[k / 8]) : 0;
        group_barrier();
        shared->codes[thread_id()] = int8_codes(values, absmax, flags);
        group_barrier();
        accumulate_strip(p, shared, row, column, start, sums, outlier_sums);
    }
    KB_UNROLL
    for (int c = 0; c < DIRECT_TEAM_WIDTH; c++) {
        const int32_t sum = (int32_t)reduce_in_team(REDUCE_ADD_INT, (uint32_t)sums[c], GPU_TEAM);
        const float value =
            int8_row_scaled(sum, absmax) + reduce_sum(outlier_sums[c], GPU_TEAM, shared->scratch);
        if (thread_id() % GPU_TEAM == 0 && column + c < p->n)
            store_int8_output(p, row, column + c, value);
    }
}

KB_KERNEL(int8_linear_direct, int8_product_params, 2) {
    KB_SHARED direct_shared shared;
    wait_for_inputs();
    const int64_t scanned_rows = p.threshold > 0.0F ? p.m : 0;
    for (int64_t k = 8 * thread_id(); k < p.k; k += INT8_STRIP)
        shared.outlier_bits[k / 8] = (uint8_t)gather_flags(flag_columns(
            p.dtype, p.x, p.ld_x, 0, scanned_rows, k, valid_part(p.k - k, 8), p.threshold));
    const int64_t tiles = p.m * divide_up(p.n, INT8_DIRECT_WIDTH);
    for (int64_t tile = group_id(); tile < tiles; tile += group_count())
        multiply_row_directly(&p, &shared, tile % p.m,
                              tile / p.m * INT8_DIRECT_WIDTH +
                                  thread_id() / GPU_TEAM * DIRECT_TEAM_WIDTH);
}
