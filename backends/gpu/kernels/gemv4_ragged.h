/* The low-bit product for a few rows of x, at any K and alignment. 64 threads split K of four
 * weight rows, so that each load of x serves four rows. */
#ifndef KBIT_GPU_GEMV4_RAGGED_H
#define KBIT_GPU_GEMV4_RAGGED_H

#include "backends/gpu/kernels/groups.h"
#include "backends/gpu/kernels/packed.h"
#include "backends/gpu/kernels/reduce.h"

#define RAGGED_LANES 64
#define RAGGED_THREAD_ROWS (RAGGED_WIDTH * RAGGED_LANES / GPU_GROUP)

typedef struct {
    float values[16];
    float of_team[GPU_TEAMS][RAGGED_THREAD_ROWS * RAGGED_BATCH];
} ragged_shared;

KB_FN void ragged_accumulate(const matmul_params *p, int batch, KB_LOCAL const float *values,
                             int64_t row, int64_t column, float *sums) {
    const float offset = weight_offset(&p->weight);
    for (int64_t k = 8 * (thread_id() % RAGGED_LANES); k < p->k; k += 8 * RAGGED_LANES) {
        const int valid = valid_part(p->k - k, 8);
        float w[RAGGED_THREAD_ROWS][8];
        KB_UNROLL
        for (int c = 0; c < RAGGED_THREAD_ROWS; c++)
            decode_run4(&p->weight, values, offset, min_i64(column + c, p->width - 1) * p->k + k,
                        valid, w[c]);
        KB_UNROLL
        for (int r = 0; r < batch; r++) {
            float x[8];
            load8(p->dtype, p->x, min_i64(row + r, p->m - 1) * p->ld_x + k, valid, x);
            KB_UNROLL
            for (int i = 0; i < RAGGED_THREAD_ROWS * 8; i++) {
                float *sum = &sums[r * RAGGED_THREAD_ROWS + i / 8];
                *sum = f32_fma(x[i % 8], w[i / 8][i % 8], *sum);
            }
        }
    }
}

/* One row of x, and one of the weights at a time: more would spill on Intel's Arc A-series. */
KB_FN void ragged_accumulate_packed(const matmul_params *p, KB_LOCAL const float *values,
                                    int64_t row, int64_t column, float *sums) {
    KB_NO_UNROLL
    for (int c = 0; c < RAGGED_THREAD_ROWS; c++) {
        float sum = 0.0F;
        for (int64_t k = 8 * (thread_id() % RAGGED_LANES); k < p->k; k += 8 * RAGGED_LANES) {
            const int valid = valid_part(p->k - k, 8);
            float w[8];
            float x[8];
            decode_packed_run(&p->weight, values, min_i64(column + c, p->width - 1), (uint32_t)k,
                              valid, w);
            load8(p->dtype, p->x, row * p->ld_x + k, valid, x);
            KB_UNROLL
            for (int i = 0; i < 8; i++)
                sum = f32_fma(x[i], w[i], sum);
        }
        KB_UNROLL
        for (int i = 0; i < RAGGED_THREAD_ROWS; i++)
            sums[i] = i == c ? sum : sums[i];
    }
}

KB_FN void ragged_gemv4(const matmul_params *p, bool packed, int batch,
                        KB_LOCAL ragged_shared *shared) {
    enum { TEAMS_PER_ROW = RAGGED_LANES / GPU_TEAM };
    share_code_values(&p->weight, shared->values);
    wait_for_inputs();
    const int64_t batches = divide_up(p->m, batch);
    const int64_t tiles = batches * divide_up(p->width, RAGGED_WIDTH);
    const uint32_t part = thread_id() / RAGGED_LANES;
    const uint32_t lane = thread_id() % RAGGED_LANES;
    for (int64_t tile = group_id(); tile < tiles; tile += group_count()) {
        const int64_t row = tile % batches * batch;
        const int64_t column = tile / batches * RAGGED_WIDTH + part * RAGGED_THREAD_ROWS;
        float sums[RAGGED_BATCH * RAGGED_THREAD_ROWS];
        KB_UNROLL
        for (int i = 0; i < batch * RAGGED_THREAD_ROWS; i++)
            sums[i] = 0.0F;
        if (packed)
            ragged_accumulate_packed(p, shared->values, row, column, sums);
        else
            ragged_accumulate(p, batch, shared->values, row, column, sums);
        KB_UNROLL
        for (int i = 0; i < batch * RAGGED_THREAD_ROWS; i++) {
            const uint32_t sum = reduce_in_team(REDUCE_ADD_FLOAT, f32_bits(sums[i]), GPU_TEAM);
            if (thread_id() % GPU_TEAM == 0)
                shared->of_team[thread_id() / GPU_TEAM][i] = f32_from_bits(sum);
        }
        group_barrier();
        const int r = (int)(lane / RAGGED_THREAD_ROWS);
        const int c = (int)(lane % RAGGED_THREAD_ROWS);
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
    KB_SHARED ragged_shared shared;
    ragged_gemv4(KB_PARAMS, false, 1, &shared);
}

KB_KERNEL(gemv4_batch, matmul_params, 2) {
    KB_SHARED ragged_shared shared;
    ragged_gemv4(KB_PARAMS, false, RAGGED_BATCH, &shared);
}

KB_KERNEL(gemv4_single_packed, matmul_params, 2) {
    KB_SHARED ragged_shared shared;
    ragged_gemv4(KB_PARAMS, true, 1, &shared);
}

#endif
