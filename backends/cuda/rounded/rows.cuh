/* Rounds rows of x or of the weights in one pass over memory. A team of `bands` warps holds a row
 * in its registers, as 16-bit values, and rotates it twice: to find its scale, and for its codes.
 * Teams wait only for their own warps, so some of a block's compute while the others load. */
#ifndef KBIT_CUDA_ROUNDED_ROWS_CUH
#define KBIT_CUDA_ROUNDED_ROWS_CUH

#include "backends/cuda/rounded/rotation.cuh"
#include "backends/cuda/rounded/weights.cuh"
#include "backends/gpu/kernels/rounded_line.h"

constexpr int RUN_STRIDE = WARP * GPU_RUN;
constexpr int LANE_RUNS = ROUND_WARP_VALUES / RUN_STRIDE;

/* Run i of a lane starts at column + i * RUN_STRIDE. Those past the row's end are zeros. */
using lane_runs = vector_pair[LANE_RUNS / 2];

/* The assembler cannot see that `zero` is. So it moves each word to its operand's register once,
 * rather than before every use. */
KB_FN void load_x(const rounding_params &p, int line, int column, uint32_t zero, lane_runs &runs) {
    const uint4 *row = (const uint4 *)((const uint16_t *)p.x + line * p.ld + column);
    KB_UNROLL
    for (int i = 0; i < 2 * LANE_RUNS; i++) {
        const int run = i / 2;
        uint4 words = {};
        if (column + run * RUN_STRIDE < (int)p.length)
            words = row[run * RUN_STRIDE / 8 + i % 2];
        KB_UNROLL
        for (int j = 0; j < 4; j++)
            runs[run / 2].pair(run % 2, i % 2 * 4 + j) = chunk_word(words, j) | zero;
    }
}

/* Past the end of the row it is the last run. */
KB_FN uint32_t run_start(const rounding_params &p, int column, int run) {
    return min(column + run * RUN_STRIDE, (int)p.length - GPU_RUN);
}

/* Where a rotation has one scale, each lane of the quad decodes only one of the four. */
template <int SOURCE>
KB_FN void load_run_scales(const rounding_params &p, int64_t row, int column,
                           block_scale (&scales)[LANE_RUNS]) {
    static_assert(LANE_RUNS == 4);
    const auto block = [&](int run) { return block_of_run(&p.weight, run_start(p, column, run)); };
    if (span_of(p.weight) < ROTATION) {
        load_scales<SOURCE>(p.weight, {row, row, row, row},
                            {block(0), block(1), block(2), block(3)}, scales);
        return;
    }
    block_scale own[1];
    load_scales<SOURCE>(p.weight, {row}, {block(lane_in_quad())}, own);
    KB_UNROLL
    for (int i = 0; i < LANE_RUNS; i++) {
        scales[i].scale = __shfl_sync(0xffffffffU, own[0].scale, i, 4);
        if constexpr (SOURCE == ROUND_NIBBLES)
            scales[i].zero_point = __shfl_sync(0xffffffffU, own[0].zero_point, i, 4);
    }
}

template <int SOURCE>
KB_FN void load_weights(const rounding_params &p, const pair_decoder<SOURCE> &decode, int line,
                        int column, lane_runs &runs) {
    constexpr bool BYTES = SOURCE == ROUND_BYTES;
    using stored_run = std::conditional_t<BYTES, uint4, uint2>;
    const stored_run *row = (const stored_run *)packed_codes(&p.weight, BYTES, p.first + line, 0);
    stored_run codes[LANE_RUNS];
    KB_UNROLL
    for (int i = 0; i < LANE_RUNS; i++)
        codes[i] = row[run_start(p, column, i) / GPU_RUN];
    block_scale scales[LANE_RUNS];
    load_run_scales<SOURCE>(p, p.first + line, column, scales);
    KB_UNROLL
    for (int i = 0; i < LANE_RUNS; i++) {
        if (column + i * RUN_STRIDE >= (int)p.length)
            scales[i].scale = 0.0F;
        const pair_scale scale = pair_scale_of(scales[i], scales[i]);
        KB_UNROLL
        for (int j = 0; j < 8; j++) {
            uint32_t &pair = runs[i / 2].pair(i % 2, j);
            if constexpr (BYTES)
                pair = decode(chunk_word(codes[i], j / 2), 0, j % 2 * 2, j % 2 * 2 + 1, scale);
            else
                pair = decode(j < 4 ? codes[i].x : codes[i].y, j % 4, scale);
        }
    }
}

template <int DTYPE, class Load> KB_FN void round_rows(const rounding_params &p, Load load) {
    /* Two sets, so that one barrier for each row is enough. */
    __shared__ uint32_t of_warp[2][ROUND_MOST_WARPS];
    const rotation<DTYPE> rotate;
    const int warp = warp_id(), team_warps = p.bands;
    const int team = warp / team_warps, teams = blockDim.x / WARP / team_warps;
    const int column = (warp - team * team_warps) * ROUND_WARP_VALUES + lane_id() * GPU_RUN;
    int set = 0;
    for (int line = blockIdx.x * teams + team; line < (int)p.lines; line += gridDim.x * teams) {
        lane_runs runs;
        load(line, column, runs);
        uint32_t largest = 0;
        KB_UNROLL
        for (const vector_pair &vectors : runs)
            rotate.measure(vectors, largest, largest);
        of_warp[set][warp] = __reduce_max_sync(0xffffffffU, largest);
        named_barrier(1 + team, team_warps * WARP);
        largest = of_warp[set][team * team_warps + min(lane_id(), team_warps - 1)];
        set ^= 1;
        const float factor =
            factor_of_line(&p, line, __reduce_max_sync(0xffffffffU, largest), column == 0);
        uint4 *out = (uint4 *)(p.codes + line * p.ld_codes + column);
        KB_UNROLL
        for (int i = 0; i < LANE_RUNS; i += 2) {
            uint4 codes[2];
            rotate.round(runs[i / 2], make_float2(factor, factor), codes);
            KB_UNROLL
            for (int run = i; run < i + 2; run++)
                if (column + run * RUN_STRIDE < (int)p.ld_codes)
                    out[run * WARP] = codes[run % 2];
        }
    }
}

/* x is ready once the kernel that rounds the weights has let this one start, so the two overlap.
 * One block then waits for that kernel, on behalf of the next. The fence drops stale lines. */
template <int DTYPE> KB_FN void round_x(const rounding_params &p) {
    if (p.follows_weights)
        __threadfence();
    else
        wait_for_earlier_kernel();
    let_next_kernel_start();
    const uint32_t zero = (uint32_t)p.first;
    round_rows<DTYPE>(
        p, [&](int line, int column, lane_runs &runs) { load_x(p, line, column, zero, runs); });
    if (blockIdx.x == gridDim.x - 1)
        wait_for_earlier_kernel();
}

template <int SOURCE> KB_FN void round_weight_rows(const rounding_params &p) {
    const pair_decoder<SOURCE> decode(p.weight);
    wait_for_inputs();
    round_rows<GPU_BF16>(p, [&](int line, int column, lane_runs &runs) {
        load_weights(p, decode, line, column, runs);
    });
}

#endif
