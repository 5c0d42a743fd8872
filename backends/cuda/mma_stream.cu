/* x · Wᵀ for a few rows of x, at the speed at which the weights can be read.
 *
 * A block owns consecutive weight rows, in units of 16, and its warps split the depth. The weights
 * go from memory straight into operand A of mma.sync. The order along the depth is free, so a lane
 * loads 16 contiguous bytes of a row and the 32 values of x that match; each load is replaced as
 * soon as it is used. The block's scales are contiguous too, and are decoded once at the start. */
#include "backends/cuda/pair_table.cuh"
#include "backends/gpu/kernels/weight4.h"

#include "backends/cuda/mma_stream.h"

namespace {

#if __CUDA_ARCH__ >= 800
constexpr int LANE_DEPTH = 32;
constexpr int PIECE_DEPTH = 4 * LANE_DEPTH;

/* Partial sums and scales follow it. */
struct stream_tables {
    pair_table pairs;
    float nested_values[CODE_TABLE_SIZE];
};
static_assert(sizeof(stream_tables) == STREAM_TABLE_BYTES);

/* Safe even while an earlier kernel writes the range, since all writes pass through that cache. */
KB_FN void prefetch_to_l2(const void *start, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
    constexpr uint32_t PIECE = 4096;
    const uint32_t skip = -(uint32_t)(uintptr_t)start % 16;
    if (lane_id() == 0)
        for (uint32_t at = skip + threadIdx.x / WARP * PIECE; at + 16 <= bytes;
             at += blockDim.x / WARP * PIECE)
            asm volatile(
                "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"((const char *)start + at),
                "r"(min(PIECE, (bytes - at) & ~15U)));
#endif
}

template <int DTYPE>
KB_FN void share_scales(const weight_params &weight, const float *nested_values, int64_t first,
                        int count, uint16_t *scales) {
    const float offset = weight_offset(&weight);
    for (int at = threadIdx.x * STREAM_SCALE_RUN; at < count; at += blockDim.x * STREAM_SCALE_RUN) {
        float run[STREAM_SCALE_RUN];
        if (weight.absmax) {
            load16(GPU_F32, weight.absmax, first + at, count - at, run);
        } else {
            const float absmax = weight.nested_absmax[(first + at) >> NESTED_BLOCK_SHIFT];
            const uint4 codes = load_chunk(weight.scale_codes + first + at, count - at);
            KB_UNROLL
            for (int i = 0; i < STREAM_SCALE_RUN; i++)
                run[i] = nested_scale(nested_values[chunk_byte(codes, i)], absmax, offset);
        }
        uint32_t *pairs = (uint32_t *)(scales + STREAM_SCALE_POSITION(at));
        KB_UNROLL
        for (int i = 0; i < STREAM_SCALE_RUN / 2; i++)
            pairs[i] = narrow_pair(DTYPE, run[2 * i], run[2 * i + 1]);
    }
}

/* A pass covers UNITS units, in steps of STREAM_SLOTS / UNITS pieces along the depth. */
template <int DTYPE, int BATCHES, int UNITS> struct streamer {
    static constexpr int PIECES = STREAM_SLOTS / UNITS;
    static constexpr int STEP_DEPTH = PIECES * PIECE_DEPTH;
    static constexpr int PASS_ROWS = UNITS * STREAM_UNIT;

    const matmul_params &p;
    int64_t first_row, first_x;
    int rows, x_rows, depth;
    const uint8_t *codes;
    uint32_t scale_phase; /* values between the first shared scale's block and the first row */
    uint4 slots[STREAM_SLOTS][2];
    float sums[UNITS][BATCHES][4];

    /* The index in the block's weights at which this lane's part of a slot begins. */
    KB_MEMBER uint32_t index_of(int unit_row, int half, int k) const {
        return min(unit_row + quad_id() + 8 * half, rows - 1) * depth + k;
    }

    KB_MEMBER void load_slot(int slot, int pass_row, int step_k) {
        const int unit_row = pass_row + slot % UNITS * STREAM_UNIT;
        const int k = step_k + slot / UNITS * PIECE_DEPTH + lane_in_quad() * LANE_DEPTH;
        KB_UNROLL
        for (int half = 0; half < 2; half++)
            if (unit_row < rows && k < depth)
                slots[slot][half] = load_streaming(codes + index_of(unit_row, half, k) / 2);
    }

    KB_MEMBER void load_x(int k, uint4 (&x)[BATCHES][4]) const {
        KB_UNROLL
        for (int batch = 0; batch < BATCHES; batch++) {
            const int row = batch * STREAM_BATCH + quad_id();
            const uint4 *at = (const uint4 *)((const uint16_t *)p.x + (first_x + row) * p.ld_x + k);
            KB_UNROLL
            for (int i = 0; i < 4; i++)
                x[batch][i] = row < x_rows && k < depth ? at[i] : make_uint4(0, 0, 0, 0);
        }
    }

    KB_MEMBER void multiply_slot(int slot, int unit_row, int k, const uint4 (&x)[BATCHES][4],
                                 const pair_lookup &lookup, const uint16_t *scales) {
        uint32_t scale[2];
        KB_UNROLL
        for (int half = 0; half < 2; half++) {
            const uint32_t i = (scale_phase + index_of(unit_row, half, k)) >> p.weight.block_shift;
            scale[half] = k < depth ? scales[STREAM_SCALE_POSITION(i)] : 0;
            scale[half] = low_halves(scale[half], scale[half]);
        }
        KB_UNROLL
        for (int byte = 0; byte < 16; byte += 2) {
            uint32_t a[4];
            KB_UNROLL
            for (int i = 0; i < 4; i++) {
                const uint32_t word = chunk_word(slots[slot][i % 2], byte / 4);
                a[i] = multiply_pairs<DTYPE>(lookup(word, pair_lookup::selector(byte % 4 + i / 2)),
                                             scale[i % 2]);
            }
            KB_UNROLL
            for (int batch = 0; batch < BATCHES; batch++)
                mma<DTYPE>(sums[slot % UNITS][batch], a, chunk_word(x[batch][byte / 4], byte % 4),
                           chunk_word(x[batch][byte / 4], byte % 4 + 1));
        }
    }

    KB_MEMBER void run_pass(int pass_row, int first_k, const pair_lookup &lookup,
                            const uint16_t *scales) {
        KB_UNROLL
        for (int i = 0; i < UNITS * BATCHES * 4; i++)
            (&sums[0][0][0])[i] = 0.0F;
        const int stride = blockDim.x / WARP * STEP_DEPTH;
        for (int step_k = first_k; step_k < depth; step_k += stride) {
            const bool last = step_k + stride >= depth;
            KB_UNROLL
            for (int piece = 0; piece < PIECES; piece++) {
                const int k = step_k + piece * PIECE_DEPTH + lane_in_quad() * LANE_DEPTH;
                uint4 x[BATCHES][4];
                load_x(k, x);
                KB_UNROLL
                for (int unit = 0; unit < UNITS; unit++) {
                    const int slot = piece * UNITS + unit;
                    const int unit_row = pass_row + unit * STREAM_UNIT;
                    if (unit_row < rows)
                        multiply_slot(slot, unit_row, k, x, lookup, scales);
                    load_slot(slot, last ? pass_row + PASS_ROWS : pass_row,
                              last ? first_k : step_k + stride);
                }
            }
        }
    }

    /* Adds up the warps' sums, in a fixed order. */
    KB_MEMBER void store_pass(int pass_row, float *partial, int sum_rows) const {
        float *mine = partial + threadIdx.x / WARP * sum_rows * STREAM_SUM_PITCH;
        KB_UNROLL
        for (int i = 0; i < UNITS * BATCHES * 4; i++) {
            const int row = i / (4 * BATCHES) * STREAM_UNIT + quad_id() + i % 4 / 2 * 8;
            const int x_row = i / 4 % BATCHES * STREAM_BATCH + 2 * lane_in_quad() + i % 2;
            if (x_row < x_rows)
                mine[x_row * STREAM_SUM_PITCH + row] = (&sums[0][0][0])[i];
        }
        __syncthreads();
        for (int i = threadIdx.x; i < x_rows * PASS_ROWS; i += blockDim.x) {
            const int x_row = i / PASS_ROWS;
            const int row = i % PASS_ROWS;
            if (pass_row + row >= rows)
                continue;
            const int64_t column = first_row + pass_row + row;
            const float bias = p.bias ? load_value(DTYPE, p.bias, column) : 0.0F;
            float sum = 0.0F;
            KB_UNROLL_8
            for (int warp = 0; warp < blockDim.x / WARP; warp++)
                sum += partial[(warp * sum_rows + x_row) * STREAM_SUM_PITCH + row];
            store_value(DTYPE, p.y, (first_x + x_row) * p.ld_y + column, sum + bias);
        }
    }
};

template <int DTYPE, int BATCHES, int UNITS> KB_FN void stream(const stream_params &params) {
    extern __shared__ uint4 shared[];
    stream_tables &tables = *(stream_tables *)shared;
    float *partial = (float *)(&tables + 1);
    uint16_t *scales =
        (uint16_t *)(partial + blockDim.x / WARP * params.sum_rows * STREAM_SUM_PITCH);

    const matmul_params &p = params.product;
    const weight_params &weight = p.weight;
    streamer<DTYPE, BATCHES, UNITS> s = {p};
    s.first_row = (int64_t)(blockIdx.x / params.batches) * params.units_per_block * STREAM_UNIT;
    s.first_x = blockIdx.x % params.batches * BATCHES * STREAM_BATCH;
    s.rows = valid_part(p.width - s.first_row, params.units_per_block * STREAM_UNIT);
    s.x_rows = valid_part(p.m - s.first_x, BATCHES * STREAM_BATCH);
    s.depth = (int)p.depth;
    const int64_t first_value = s.first_row * p.depth;
    const int64_t first_scale = first_value >> weight.block_shift & -STREAM_SCALE_RUN;
    s.codes = weight.codes + first_value / 2;
    s.scale_phase = (uint32_t)(first_value - (first_scale << weight.block_shift));
    const int scale_count = ((s.scale_phase + s.rows * s.depth - 1) >> weight.block_shift) + 1;

    if (weight.absmax)
        prefetch_to_l2(weight.absmax + first_scale, scale_count * sizeof(float));
    else
        prefetch_to_l2(weight.scale_codes + first_scale, scale_count);
    prefetch_to_l2(s.codes, min(s.rows * s.depth / 2, params.prefetch_bytes));
    const bool shares_nested = !weight.absmax && threadIdx.x < CODE_TABLE_SIZE;
    const float nested_value = shares_nested ? weight.nested_values[threadIdx.x] : 0.0F;
    tables.pairs.build(DTYPE, weight.values);
    if (shares_nested)
        tables.nested_values[threadIdx.x] = nested_value;
    __syncthreads();

    if (!params.constant_weights)
        wait_for_inputs();
    const int first_k = warp_id() * s.STEP_DEPTH;
    KB_UNROLL
    for (int slot = 0; slot < STREAM_SLOTS; slot++)
        s.load_slot(slot, 0, first_k);
    share_scales<DTYPE>(weight, tables.nested_values, first_scale, scale_count, scales);
    if (params.constant_weights)
        wait_for_inputs();

    const pair_lookup lookup(tables.pairs);
    for (int pass_row = 0; pass_row < s.rows; pass_row += s.PASS_ROWS) {
        __syncthreads();
        s.run_pass(pass_row, first_k, lookup, scales);
        s.store_pass(pass_row, partial, params.sum_rows);
    }
}
#endif

template <int DTYPE, int BATCHES, int UNITS>
__global__ void __launch_bounds__(STREAM_MOST_WARPS *WARP, 1)
    mma_stream(const __grid_constant__ stream_params params) {
#if __CUDA_ARCH__ >= 800
    stream<DTYPE, BATCHES, UNITS>(params);
#endif
}

} // namespace

#define FOR_BATCHES(dtype, batches)                                                                \
    { (const void *)mma_stream<dtype, batches, 2>, (const void *)mma_stream<dtype, batches, 4> }

extern "C" const void *const stream_kernels[2][2][2] = {
    {FOR_BATCHES(GPU_F16, 1), FOR_BATCHES(GPU_F16, 2)},
    {FOR_BATCHES(GPU_BF16, 1), FOR_BATCHES(GPU_BF16, 2)},
};
