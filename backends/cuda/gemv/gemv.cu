/* GEMV: x · Wᵀ for a few rows of x, at the speed at which the weights can be read.
 *
 * W is [N, K], as stored. A block owns consecutive weight rows, in units of 16, and its warps split
 * K. A warp keeps 128 columns of x in registers while it goes through the units. Each lane copies
 * its own bytes into a ring in shared memory with cp.async, far ahead: unlike loads into registers,
 * such copies can be waited for one by one. The block's scales are contiguous, and are decoded once
 * at the start. */
#include "backends/cuda/gemv/math.cuh"
#include "backends/cuda/weights/scale_decoder.cuh"

#include "backends/cuda/gemv/params.h"

namespace {

#if __CUDA_ARCH__ >= 800
constexpr int PIECE_K = 4 * LANE_K;
constexpr int PREFETCH_BYTES = 32 << 10; /* of a block's weights, while the kernel before it ends */
static_assert(sizeof(pair_table) == GEMV_TABLE_BYTES);

/* By all the warps of a block. */
KB_FN void prefetch_to_l2(const void *start, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
    constexpr uint32_t PIECE = 4096;
    const uint32_t skip = -(uint32_t)(uintptr_t)start % 16;
    if (lane_id() == 0)
        for (uint32_t at = skip + threadIdx.x / WARP * PIECE; at + 16 <= bytes;
             at += blockDim.x / WARP * PIECE)
            prefetch_aligned((const char *)start + at, min(PIECE, (bytes - at) & ~15U));
#endif
}

/* A block's part of the product. */
struct block_share {
    int64_t first_row, first_scale;
    int rows, x_rows, k, scale_count;
    const uint8_t *codes;
    uint32_t scale_phase; /* values between the start of first_scale's block and the first row */

    KB_MEMBER explicit block_share(const gemv_params &params) {
        const matmul_params &p = params.product;
        const int most_rows = params.units_per_block * GEMV_UNIT;
        first_row = (int64_t)blockIdx.x * most_rows;
        rows = valid_part(p.width - first_row, most_rows);
        x_rows = (int)p.m;
        k = (int)p.k;
        const int64_t first_value = first_row * p.k;
        codes = p.weight.codes + first_value / 2;
        first_scale = first_value >> p.weight.block_shift & -GEMV_SCALE_RUN;
        scale_phase = (uint32_t)(first_value - (first_scale << p.weight.block_shift));
        scale_count = ((scale_phase + rows * k - 1) >> p.weight.block_shift) + 1;
    }

    /* Where this lane's part of a piece begins among the block's weights. Past their edges it
     * repeats the last, whose product is not stored or meets zeros of x. */
    KB_MEMBER uint32_t index_of(int unit_row, int half, int piece_k) const {
        return min(unit_row + quad_id() + 8 * half, rows - 1) * k +
               min(piece_k + lane_in_quad() * LANE_K, k - LANE_K);
    }
};

/* A warp's pieces on their way, in the order of use: by pass, k and unit. */
template <int PASS_ROWS> struct piece_ring {
    const block_share &share;
    static constexpr uint32_t BYTES = GEMV_RING * GEMV_PIECE_BYTES;
    uint32_t base;
    int first_k;
    uint32_t head = 0;
    int pass_row = 0, unit_row = 0, k;

    KB_MEMBER piece_ring(const block_share &s, uint32_t rings, int warp)
        : share(s), first_k(warp * PIECE_K), k(first_k) {
        base = rings + warp * BYTES + lane_id() * sizeof(uint4);
    }

    /* Starts the next piece, into the place of the one just taken. */
    KB_MEMBER void refill() {
        if (unit_row < share.rows && k < share.k) {
            KB_UNROLL
            for (int half = 0; half < 2; half++)
                copy_async(base + head + half * GEMV_PIECE_BYTES / 2,
                           share.codes + share.index_of(unit_row, half, k) / 2);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
        head = (head + GEMV_PIECE_BYTES) & (BYTES - 1);
        unit_row += GEMV_UNIT;
        if (unit_row < min(pass_row + PASS_ROWS, share.rows))
            return;
        k += blockDim.x / WARP * PIECE_K;
        if (k >= share.k) {
            k = first_k;
            pass_row += PASS_ROWS;
        }
        unit_row = pass_row;
    }

    KB_MEMBER void take(uint4 *halves) const {
        asm volatile("cp.async.wait_group %0;" ::"n"(GEMV_RING - 1) : "memory");
        KB_UNROLL
        for (int half = 0; half < 2; half++)
            halves[half] = load_shared<uint4>(base + head + half * GEMV_PIECE_BYTES / 2);
    }
};

template <int DTYPE>
KB_FN void share_scales(const weight_params &weight, const pair_table &table,
                        const block_share &share, void *scales) {
    const scale_decoder<> decoder(weight, table.nested_values);
    for (int at = threadIdx.x * GEMV_SCALE_RUN; at < share.scale_count;
         at += blockDim.x * GEMV_SCALE_RUN) {
        float run[GEMV_SCALE_RUN];
        decoder.run(share.first_scale + at, share.scale_count - at, run);
        const int first_pair = GEMV_SCALE_POSITION(at) / 2;
        KB_UNROLL
        for (int i = 0; i < GEMV_SCALE_RUN / 2; i++) {
            if constexpr (DTYPE == GPU_F32)
                ((float2 *)scales)[first_pair + i] = make_float2(run[2 * i], run[2 * i + 1]);
            else
                ((uint32_t *)scales)[first_pair + i] =
                    narrow_pair(DTYPE, run[2 * i], run[2 * i + 1]);
        }
    }
}

/* Adds up the warps' sums in a fixed order, as many weight rows at a time as there is room for. */
template <class Math>
KB_FN void store_pass(const gemv_params &params, const block_share &share, int pass_row,
                      const float (&sums)[Math::UNITS][Math::SUMS], float *partial) {
    const matmul_params &p = params.product;
    const int round_rows = 1 << params.sum_shift;
    const int pitch = round_rows + GEMV_SUM_PADDING;
    const int rows = min(share.rows - pass_row, Math::UNITS * GEMV_UNIT);
    float *mine =
        partial + (threadIdx.x / WARP * share.x_rows + 2 * lane_in_quad()) * pitch + quad_id();
    for (int first = 0; first < rows; first += round_rows) {
        if (pass_row + first > 0)
            __syncthreads();
        KB_UNROLL
        for (int unit = 0; unit < Math::UNITS; unit++) {
            const int unit_row = unit * GEMV_UNIT - first;
            KB_UNROLL
            for (int i = 0; i < Math::SUMS; i++) {
                const int x_row = i / 4 * 8 + i % 2;
                if (unit_row >= 0 && unit_row < round_rows &&
                    x_row + 2 * lane_in_quad() < share.x_rows)
                    mine[x_row * pitch + unit_row + i / 2 % 2 * 8] = sums[unit][i];
            }
        }
        __syncthreads();
        for (int i = threadIdx.x; i < share.x_rows * round_rows; i += blockDim.x) {
            const int x_row = i >> params.sum_shift;
            const int row = i & (round_rows - 1);
            if (first + row >= rows)
                continue;
            const int64_t column = share.first_row + pass_row + first + row;
            const float bias = p.bias ? load_value(Math::DTYPE, p.bias, column) : 0.0F;
            float sum = 0.0F;
            KB_UNROLL_8
            for (int warp = 0; warp < blockDim.x / WARP; warp++)
                sum += partial[(warp * share.x_rows + x_row) * pitch + row];
            store_value(Math::DTYPE, p.y, x_row * p.ld_y + column, sum + bias);
        }
    }
}

template <class Math> KB_FN void gemv(const gemv_params &params) {
    using scale_type = typename Math::scale_type;
    constexpr int PASS_ROWS = Math::UNITS * GEMV_UNIT;
    extern __shared__ __align__(128) uint8_t shared[];
    const int warps = blockDim.x / WARP;
    pair_table &table = *(pair_table *)shared;
    uint8_t *rings = shared + sizeof table;
    float *partial = (float *)(rings + warps * GEMV_RING * GEMV_PIECE_BYTES);
    scale_type *scales = (scale_type *)(shared + params.scales_at);

    const matmul_params &p = params.product;
    const weight_params &weight = p.weight;
    const block_share share(params);
    scale_decoder<>::prefetch(weight, share.first_scale, share.scale_count,
                              [](const void *at, uint32_t bytes) { prefetch_to_l2(at, bytes); });
    prefetch_to_l2(share.codes, min(share.rows * share.k / 2, PREFETCH_BYTES));
    table.build<Math::DTYPE>(weight, blockDim.x);
    __syncthreads();

    if (!params.constant_weights)
        wait_for_inputs();
    piece_ring<PASS_ROWS> ring(share, shared_address(rings), warp_id());
    KB_NO_UNROLL
    for (int i = 0; i < GEMV_RING; i++)
        ring.refill();
    share_scales<Math::DTYPE>(weight, table, share, scales);
    if (params.constant_weights)
        wait_for_inputs();

    Math math;
    const auto load_x = [&](int piece_k) {
        const int k = piece_k + lane_in_quad() * LANE_K;
        math.load_x(p.x, p.ld_x, k < share.k ? share.x_rows : 0, k);
    };
    load_x(ring.first_k);
    __syncthreads();
    const pair_lookup<Math::DTYPE> lookup(table);
    for (int pass_row = 0; pass_row < share.rows; pass_row += PASS_ROWS) {
        float sums[Math::UNITS][Math::SUMS] = {};
        for (int k = ring.first_k; k < share.k;) {
            KB_UNROLL
            for (int unit = 0; unit < Math::UNITS; unit++) {
                const int unit_row = pass_row + unit * GEMV_UNIT;
                if (unit_row >= share.rows)
                    break;
                scale_type own_scales[2];
                KB_UNROLL
                for (int half = 0; half < 2; half++) {
                    const uint32_t index = share.scale_phase + share.index_of(unit_row, half, k);
                    own_scales[half] = scales[GEMV_SCALE_POSITION(index >> weight.block_shift)];
                }
                uint4 bytes[2];
                ring.take(bytes);
                math.multiply(bytes, own_scales, lookup, sums[unit]);
                ring.refill();
            }
            k += warps * PIECE_K;
            if (k < share.k || pass_row + PASS_ROWS < share.rows)
                load_x(k < share.k ? k : ring.first_k);
        }
        KB_UNROLL
        for (int unit = 0; unit < Math::UNITS; unit++)
            Math::finish(sums[unit]);
        store_pass<Math>(params, share, pass_row, sums, partial);
    }
}
#endif

template <class Math>
__global__ void __launch_bounds__(GEMV_MOST_WARPS *WARP, 1)
    gemv_product(const __grid_constant__ gemv_params params) {
#if __CUDA_ARCH__ >= 800
    gemv<Math>(params);
#endif
}

} // namespace

#define GEMV_KERNEL(name, ...)                                                                     \
    { (const void *)gemv_product<__VA_ARGS__>, name, __VA_ARGS__::DTYPE, __VA_ARGS__::X_ROWS }

extern "C" const gemv_kernel gemv_kernels[] = {
    GEMV_KERNEL("f32_stream1", scalar_math<1>),
    GEMV_KERNEL("f32_stream2", scalar_math<2>),
    GEMV_KERNEL("mma_stream8", tensor_math<GPU_F16, 1>),
    GEMV_KERNEL("mma_stream16", tensor_math<GPU_F16, 2>),
    GEMV_KERNEL("mma_stream8", tensor_math<GPU_BF16, 1>),
    GEMV_KERNEL("mma_stream16", tensor_math<GPU_BF16, 2>),
    {},
};
