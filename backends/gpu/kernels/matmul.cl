/* Products in plain f32 arithmetic, for any shape, type and alignment.
 *
 * gemv4, for a few rows of x: 64 threads split K of four weight rows, so that each load of
 * x serves four rows. matmul_tile, for the rest: a group decodes 64 x 32 slices of both operands
 * into shared memory, and each thread keeps 4 x 4 sums. */
#include "backends/gpu/kernels/groups.h"
#include "backends/gpu/kernels/reduce.h"
#include "backends/gpu/kernels/weight4.h"

#define GEMV_LANES 64
#define GEMV_THREAD_ROWS (GEMV_ROWS * GEMV_LANES / GPU_GROUP)

typedef struct {
    float values[16];
    float of_team[GPU_TEAMS][GEMV_THREAD_ROWS * GEMV_BATCH];
} gemv_shared;

KB_FN void gemv_accumulate(const matmul_params *p, int batch, KB_LOCAL const float *values,
                           int64_t row, int64_t column, float *sums) {
    const float offset = weight_offset(&p->weight);
    for (int64_t k = 8 * (thread_id() % GEMV_LANES); k < p->k; k += 8 * GEMV_LANES) {
        const int valid = valid_part(p->k - k, 8);
        float w[GEMV_THREAD_ROWS][8];
        KB_UNROLL
        for (int c = 0; c < GEMV_THREAD_ROWS; c++) {
            const int64_t index = min_i64(column + c, p->width - 1) * p->k + k;
            decode_run4(&p->weight, values, offset, index, valid, w[c]);
        }
        KB_UNROLL
        for (int r = 0; r < batch; r++) {
            float x[8];
            load8(p->dtype, p->x, min_i64(row + r, p->m - 1) * p->ld_x + k, valid, x);
            KB_UNROLL
            for (int i = 0; i < GEMV_THREAD_ROWS * 8; i++) {
                float *sum = &sums[r * GEMV_THREAD_ROWS + i / 8];
                *sum = f32_fma(x[i % 8], w[i / 8][i % 8], *sum);
            }
        }
    }
}

KB_FN void gemv4(const matmul_params *p, int batch, KB_LOCAL gemv_shared *shared) {
    enum { TEAMS_PER_ROW = GEMV_LANES / GPU_TEAM };
    share_code_values(&p->weight, shared->values);
    wait_for_inputs();
    const int64_t batches = divide_up(p->m, batch);
    const int64_t tiles = batches * divide_up(p->width, GEMV_ROWS);
    const uint32_t part = thread_id() / GEMV_LANES;
    const uint32_t lane = thread_id() % GEMV_LANES;
    for (int64_t tile = group_id(); tile < tiles; tile += group_count()) {
        const int64_t row = tile % batches * batch;
        const int64_t column = tile / batches * GEMV_ROWS + part * GEMV_THREAD_ROWS;
        float sums[GEMV_BATCH * GEMV_THREAD_ROWS];
        KB_UNROLL
        for (int i = 0; i < batch * GEMV_THREAD_ROWS; i++)
            sums[i] = 0.0F;
        gemv_accumulate(p, batch, shared->values, row, column, sums);
        KB_UNROLL
        for (int i = 0; i < batch * GEMV_THREAD_ROWS; i++) {
            const uint32_t sum = reduce_in_team(REDUCE_ADD_FLOAT, f32_bits(sums[i]), GPU_TEAM);
            if (thread_id() % GPU_TEAM == 0)
                shared->of_team[thread_id() / GPU_TEAM][i] = f32_from_bits(sum);
        }
        group_barrier();
        const int r = (int)(lane / GEMV_THREAD_ROWS);
        const int c = (int)(lane % GEMV_THREAD_ROWS);
        if (r < batch && row + r < p->m && column + c < p->width) {
            float sum = 0.0F;
            for (uint32_t team = 0; team < TEAMS_PER_ROW; team++)
                sum += shared->of_team[part * TEAMS_PER_ROW + team][lane];
            store_output(p, 0, row + r, column + c, sum);
        }
        group_barrier();
    }
}

KB_KERNEL(gemv4_single, matmul_params, 2) {
    KB_SHARED gemv_shared shared;
    gemv4(KB_PARAMS, 1, &shared);
}

KB_KERNEL(gemv4_batch, matmul_params, 2) {
    KB_SHARED gemv_shared shared;
    gemv4(KB_PARAMS, GEMV_BATCH, &shared);
}

#define TILE_K 32
#define TILE_PITCH (MATMUL_TILE + 4)

typedef struct {
    float x[TILE_K][TILE_PITCH];
    float w[TILE_K][TILE_PITCH];
    float values[16];
} tile_shared;

/* This thread's eight weights of the slice that starts at k: a piece of one stored row. */
KB_FN void load_tile_weights(const matmul_params *p, KB_LOCAL const float *values, int64_t group,
                             int64_t column, int64_t k, float *out) {
    const uint32_t thread = thread_id();
    const int64_t rows = p->transposed ? p->k : p->width;
    const int64_t length = p->transposed ? p->width : p->k;
    const int64_t row = p->transposed ? k + thread / 8 : column + thread / 4;
    const int64_t at = p->transposed ? column + thread % 8 * 8 : k + thread % 4 * 8;
    const int valid = row < rows ? valid_part(length - at, 8) : 0;
    const int64_t index = (group * rows + row) * p->ld_w + at;
    if (p->is_dense)
        load8(p->dtype, p->dense, index, valid, out);
    else
        decode_run4(&p->weight, values, weight_offset(&p->weight), index, valid, out);
}

KB_FN void multiply_slice(KB_LOCAL const tile_shared *shared, float *sums) {
    /* Summing each slice apart keeps the rounding error of long sums small. */
    float slice[16];
    KB_UNROLL
    for (int i = 0; i < 16; i++)
        slice[i] = 0.0F;
    KB_UNROLL_8
    for (int k = 0; k < TILE_K; k++) {
        const u32x4 x = *(KB_LOCAL const u32x4 *)&shared->x[k][thread_id() / 16 * 4];
        const u32x4 w = *(KB_LOCAL const u32x4 *)&shared->w[k][thread_id() % 16 * 4];
        KB_UNROLL
        for (int i = 0; i < 16; i++)
            slice[i] = f32_fma(f32_from_bits(chunk_word(x, i / 4)),
                               f32_from_bits(chunk_word(w, i % 4)), slice[i]);
    }
    KB_UNROLL
    for (int i = 0; i < 16; i++)
        sums[i] += slice[i];
}

KB_FN void multiply_tile(const matmul_params *p, KB_LOCAL tile_shared *shared, row_tile rows,
                         int64_t column) {
    const uint32_t thread = thread_id();
    float sums[16];
    KB_UNROLL
    for (int i = 0; i < 16; i++)
        sums[i] = 0.0F;
    for (int64_t k = 0; k < p->k; k += TILE_K) {
        const int64_t at = k + thread % 4 * 8;
        const int valid = (int)(thread / 4) < rows.count ? valid_part(p->k - at, 8) : 0;
        const raw8 raw = load_raw8(p->dtype, p->x, (rows.first + thread / 4) * p->ld_x + at, valid);
        float x[8];
        float w[8];
        load_tile_weights(p, shared->values, rows.group, column, k, w);
        unpack8(p->dtype, raw, x);
        group_barrier();
        KB_UNROLL
        for (int i = 0; i < 8; i++) {
            shared->x[thread % 4 * 8 + i][thread / 4] = x[i];
            if (p->transposed)
                shared->w[thread / 8][thread % 8 * 8 + i] = w[i];
            else
                shared->w[thread % 4 * 8 + i][thread / 4] = w[i];
        }
        group_barrier();
        multiply_slice(shared, sums);
    }
    KB_UNROLL
    for (int i = 0; i < 16; i++) {
        const int r = (int)(thread / 16 * 4) + i / 4;
        const int64_t c = column + thread % 16 * 4 + i % 4;
        if (r < rows.count && c < p->width)
            store_output(p, rows.group, rows.first + r, c, sums[i]);
    }
}

KB_KERNEL(matmul_tile, matmul_params, 2) {
    KB_SHARED tile_shared shared;
    share_code_values(&KB_PARAMS->weight, shared.values);
    wait_for_inputs();
    const int64_t slots = ROW_TILE_SLOTS(&p, MATMUL_TILE);
    const int64_t tiles = slots * divide_up(p.width, MATMUL_TILE);
    for (int64_t tile = group_id(); tile < tiles; tile += group_count()) {
        const row_tile rows = find_row_tile(&p, tile % slots, MATMUL_TILE);
        if (rows.count)
            multiply_tile(&p, &shared, rows, tile / slots * MATMUL_TILE);
    }
}
