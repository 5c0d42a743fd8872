/* The scales of a 4-bit tile, which three producer warps decode into a ring of their own.
 *
 * A window holds 1024 scales: several steps of the tile's K. Neighbouring lanes take the
 * neighbouring scales of a stored row, because a load costs the shared memory pipe one cycle for
 * each cache line that it touches, and decoding the weights needs those cycles. */
#ifndef KBIT_CUDA_TILE_SCALES_CUH
#define KBIT_CUDA_TILE_SCALES_CUH

#include <type_traits>

#include "backends/cuda/tile/pipeline.cuh"
#include "backends/cuda/weights/scale_decoder.cuh"

template <int DTYPE, bool BACKWARD, int WINDOWS> struct scale_ring {
    using scale = std::conditional_t<DTYPE == GPU_F32, float, uint16_t>;
    static constexpr int WARPS = PRODUCER_WARPS - 1;
    static constexpr int SCALES = 1024;
    static constexpr int FINE_SHIFT = 5; /* of the smallest block */
    /* A slice has one scale for each of the stored rows in a step; its padding shifts the banks. */
    static constexpr int SLICE_ROWS = BACKWARD ? TILE_STEP_K : TILE_WIDTH;
    static constexpr int SLICE = SLICE_ROWS + 8;

    alignas(16) scale windows[WINDOWS][SCALES / SLICE_ROWS * SLICE];
    uint64_t full[WINDOWS], empty[WINDOWS];

    static KB_MEMBER int steps_per_window(const tile_params &p) {
        return SCALES / TILE_WIDTH >> p.fine_scales;
    }

    static KB_MEMBER int stored_rows(const tile_params &p) {
        return BACKWARD ? (int)p.product.k : p.width;
    }

    KB_MEMBER void start_barriers() {
        for (int i = 0; i < WINDOWS; i++) {
            barrier_init(&full[i], WARPS * WARP);
            barrier_init(&empty[i], CONSUMERS);
        }
    }

    /* Asks for the line that each stored row of the window at k starts in. */
    static KB_MEMBER void prefetch(const tile_params &p, const tile &t, int k) {
        const weight_params &weight = p.product.weight;
        const int first_row = BACKWARD ? k : t.column;
        const int end_row = min(first_row + (BACKWARD ? SCALES / 2 : TILE_WIDTH), stored_rows(p));
        KB_NO_UNROLL
        for (int row = first_row + threadIdx.x - (TILE_THREADS - WARPS * WARP); row < end_row;
             row += WARPS * WARP) {
            const int64_t block =
                (row * p.product.ld_w + (BACKWARD ? t.column : k)) >> weight.block_shift;
            scale_decoder<>::prefetch(weight, block, 1,
                                      [](const void *at, uint32_t) { prefetch_line(at); });
        }
    }

    /* Backward, a consumer lane wants rows 8 i + 2 t and the next, for all i, side by side. */
    static KB_MEMBER int position(int row, int place, int across) {
        if constexpr (BACKWARD)
            return (((row >> 6) << across) + place) * SLICE + (row & 6) * 8 + (row >> 2 & 14) +
                   (row & 1);
        return place * SLICE + row;
    }

    /* Decodes the window that starts at k. Outside the matrix a scale is zero, whatever the
     * box of weights holds there. */
    KB_MEMBER void fill(const tile_params &p, const scale_decoder<> &decoder, const tile &t, int k,
                        ring_position<WINDOWS> ring) {
        constexpr int THREADS = WARPS * WARP;
        constexpr int EACH = (SCALES + THREADS - 1) / THREADS;
        const weight_params &weight = p.product.weight;
        const int thread = threadIdx.x - (TILE_THREADS - THREADS);
        const int across = BACKWARD ? 1 + p.fine_scales : 3; /* log2 of the scales of a row */
        const int place = thread & ((1 << across) - 1);
        const int row = thread >> across;
        const int stride = THREADS >> across;
        const int first_row = BACKWARD ? k : t.column;
        const int at = (BACKWARD ? t.column : k) + (place << (FINE_SHIFT + 1 - p.fine_scales));
        const uint32_t length = (uint32_t)p.product.ld_w;
        const int rows = at < length ? min(stored_rows(p) - first_row, SCALES >> across) : 0;
        const auto block = [&](int i) {
            const uint32_t stored_row = t.group * stored_rows(p) + first_row + row + i * stride;
            const uint32_t fine = stored_row * (length >> FINE_SHIFT) + (at >> FINE_SHIFT);
            return row + i * stride < rows ? fine >> (weight.block_shift - FINE_SHIFT) : 0;
        };
        float scales[EACH];
        decoder.decode(block, scales);
        barrier_wait(&empty[ring.slot], ring.parity);
        KB_UNROLL
        for (int i = 0; i < EACH; i++) {
            const float value = row + i * stride < rows ? scales[i] : 0.0F;
            if (i + 1 < EACH || thread + i * THREADS < SCALES)
                store_value(DTYPE, windows[ring.slot], position(row + i * stride, place, across),
                            value);
        }
        barrier_arrive(&full[ring.slot]);
    }

    /* A consumer warp's place. */
    struct reader {
        ring_position<WINDOWS> ring = {0, 0};
        int steps_left = -1; /* in the window that it holds; negative if it holds none */
        const scale *next = nullptr;

        KB_MEMBER void release(scale_ring &scales) {
            barrier_arrive(&scales.empty[ring.slot]);
            ring.advance(1);
            steps_left = -1;
        }

        /* The first slice of the next `steps` steps. */
        KB_MEMBER const scale *take(const tile_params &p, scale_ring &scales, int steps) {
            next += steps * step_stride(p);
            if (steps_left <= 0) {
                if (steps_left == 0)
                    release(scales);
                barrier_wait(&scales.full[ring.slot], ring.parity);
                steps_left = steps_per_window(p);
                next = scales.windows[ring.slot];
            }
            steps_left -= steps;
            return next;
        }
    };

    static KB_MEMBER int step_stride(const tile_params &p) {
        return (BACKWARD ? 2 * SLICE : SLICE) << p.fine_scales;
    }
};

#endif
