/* The low-rank term of a rounded product. The int8 tile adds it in 16 bits, on the tensor cores,
 * once its sums are rescaled and while they are still in registers. */
#ifndef KBIT_CUDA_ROUNDED_TERM_CUH
#define KBIT_CUDA_ROUNDED_TERM_CUH

#include "backends/cuda/tile/schedule.cuh"

/* One batch of ranks of both factors. The adapter keeps its layout, so backward a row is a rank. */
template <int HEIGHT> struct alignas(128) term_batch {
    static constexpr int RANKS = 32, PITCH = 2 * RANKS, PIECES = PITCH / 16;
    static constexpr int TRANSPOSED_PITCH = 2 * TILE_WIDTH;

    uint8_t low[HEIGHT * PITCH];
    uint8_t adapter[TILE_WIDTH * PITCH];

    /* Copies the batch from rank `first` on, with zeros outside the factors. The caller adds the
     * barrier. */
    template <int THREADS>
    KB_MEMBER void fetch(const int8_product_params &p, const tile &t, int thread, int first) {
        const int ranks = p.rank - first, columns = (int)p.n - t.column;
        const auto copy = [](uint8_t *to, const void *base, int64_t index, int valid) {
            copy_async(shared_address(to), (const uint16_t *)base + (valid > 0 ? index : 0),
                       2 * min(max(valid, 0), 8));
        };
        KB_NO_UNROLL
        for (int i = thread; i < HEIGHT * PIECES; i += THREADS) {
            const int row = i / PIECES, rank = i % PIECES * 8;
            copy(low + swizzled<PITCH>(16 * i), p.low, (t.row + row) * p.ld_low + first + rank,
                 row < t.rows ? ranks - rank : 0);
        }
        KB_NO_UNROLL
        for (int i = thread; i < TILE_WIDTH * PIECES; i += THREADS) {
            if (p.transposed) {
                const int rank = i / (TILE_WIDTH / 8), column = i % (TILE_WIDTH / 8) * 8;
                copy(adapter + 16 * i, p.adapter, (first + rank) * p.ld_adapter + t.column + column,
                     rank < ranks ? columns - column : 0);
            } else {
                const int column = i / PIECES, rank = i % PIECES * 8;
                copy(adapter + swizzled<PITCH>(16 * i), p.adapter,
                     (t.column + column) * p.ld_adapter + first + rank,
                     column < columns ? ranks - rank : 0);
            }
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
    }

    /* Adds 16 of the ranks to the warp's 16 columns. */
    template <int DTYPE>
    KB_MEMBER void multiply(bool transposed, int warp, int rank,
                            float (&values)[HEIGHT / 2]) const {
        const int lane = lane_id();
        const int row = lane / 16 * 8 + lane % 8, half = lane / 8 % 2;
        const uint4 words =
            transposed
                ? load_matrices<true>(shared_address(adapter) + (rank + row) * TRANSPOSED_PITCH +
                                      32 * warp + 16 * half)
                : load_matrices<false>(
                      shared_address(adapter) +
                      swizzled<PITCH>((16 * warp + lane % 16) * PITCH + 2 * rank + lane / 16 * 16));
        const uint32_t a[4] = {words.x, words.y, words.z, words.w};
        const uint32_t first =
            shared_address(low) + swizzled<PITCH>(row * PITCH + 2 * rank + 16 * half);
        KB_UNROLL
        for (int i = 0; i < HEIGHT / 16; i++) {
            const uint4 b = load_matrices<false>(first + 16 * i * PITCH);
            mma<DTYPE>(values + 8 * i, a, b.x, b.y);
            mma<DTYPE>(values + 8 * i + 4, a, b.z, b.w);
        }
    }
};

#endif
