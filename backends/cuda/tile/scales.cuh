/* The scales of a 4-bit tile, which three producer warps decode into a ring of their own.
 *
 * A window holds 1024 scales: several steps of the tile's K. Neighbouring lanes take the
 * neighbouring scales of a stored row, because a load costs the shared memory pipe one cycle for
 * each cache line that it touches, and decoding the weights needs those cycles. */
#ifndef KBIT_CUDA_TILE_SCALES_CUH
#define KBIT_CUDA_TILE_SCALES_CUH

#include "backends/cuda/tile/pipeline.cuh"
#include "backends/cuda/weights/scale_runs.cuh"

/* RUN is 4 for blocks of 16 whose scales are bytes, and otherwise 1. */
template <int DTYPE, bool BACKWARD, int WINDOWS, uint32_t TRAITS, int RUN> struct scale_ring {
    using scale = std::conditional_t<DTYPE == GPU_F32, float, uint16_t>;
    static constexpr int WARPS = PRODUCER_WARPS - 1;
    static constexpr int SCALES = 1024;
    static constexpr int STEP_SHIFT = 6;
    static constexpr bool HAS_ZEROS = TRAITS & TRAIT_ZERO_POINTS;
    /* A slice has one scale for each of the stored rows in a step; its padding shifts the banks. */
    static constexpr int SLICE_ROWS = BACKWARD ? TILE_STEP_K : TILE_WIDTH;
    static constexpr int SLICE = SLICE_ROWS + 8;
    /* What the zero points add lies this far after the scales. */
    static constexpr int PLANE = SCALES / SLICE_ROWS * SLICE;

    alignas(16) scale windows[WINDOWS][(1 + HAS_ZEROS) * PLANE];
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
            scale_decoder<TRAITS>::prefetch(
                weight, block_at(p.scales, {row, unit_at(p.scales, BACKWARD ? t.column : k)}), 1,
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

    using decoder_type = run_decoder<DTYPE, TRAITS>;
    static constexpr int THREADS = WARPS * WARP;

    /* Decodes the window that starts at k. Outside the matrix a scale is zero, whatever the
     * box of weights holds there. */
    KB_MEMBER void fill(const tile_params &p, const decoder_type &decoder, const tile &t, int k,
                        ring_position<WINDOWS> ring) {
        constexpr int EACH = (SCALES + THREADS - 1) / THREADS;
        constexpr int FLAT_SHIFT = 5; /* of the smallest flat block */
        const weight_params &weight = p.product.weight;
        const int thread = threadIdx.x - (TILE_THREADS - THREADS);
        const int across = BACKWARD ? 1 + p.fine_scales : 3; /* log2 of the scales of a row */
        const int place = thread & ((1 << across) - 1);
        const int row = thread >> across;
        const int stride = THREADS >> across;
        const int first_row = BACKWARD ? k : t.column;
        const int at = (BACKWARD ? t.column : k) + (place << (STEP_SHIFT - p.fine_scales));
        const uint32_t length = (uint32_t)p.product.ld_w;
        const int rows = at < length ? min(stored_rows(p) - first_row, SCALES >> across) : 0;
        const auto block = [&](int i) {
            const uint32_t stored_row = t.group * stored_rows(p) + first_row + row + i * stride;
            const uint32_t flat = stored_row * (length >> FLAT_SHIFT) + (at >> FLAT_SHIFT);
            const uint32_t inside =
                TRAITS & TRAIT_ROW_BLOCKS
                    ? block_at(p.scales, {(int)stored_row, unit_at(p.scales, at)})
                    : flat >> (weight.block_shift - FLAT_SHIFT);
            return row + i * stride < rows ? inside : 0;
        };
        uint32_t zero_points[EACH];
        KB_UNROLL
        for (int i = 0; i < EACH && HAS_ZEROS; i++)
            zero_points[i] = weight.zero_points ? weight.zero_points[block(i)] : INT4_ZERO;
        float scales[EACH];
        decoder.decode(block, scales);
        barrier_wait(&empty[ring.slot], ring.parity);
        KB_UNROLL
        for (int i = 0; i < EACH; i++) {
            const int to = position(row + i * stride, place, across);
            const float value = row + i * stride < rows ? decoder.for_codes(scales[i]) : 0.0F;
            if (i + 1 == EACH && thread + i * THREADS >= SCALES)
                break;
            store_value(DTYPE, windows[ring.slot], to, value);
            if (HAS_ZEROS)
                store_value(DTYPE, windows[ring.slot], PLANE + to,
                            decoder.take_shift(zero_points[i]));
        }
        barrier_arrive(&full[ring.slot]);
    }

    /* With blocks of 16, a window is two runs of each of 128 stored rows. A thread takes a run in
     * two neighbouring rows, and a third of the threads take a second. */
    struct run_share {
        static constexpr int ACROSS = 3, RUNS = 4;
        int span, own_row, first_row, rows;
        uint32_t unit;

        /* The shuffle keeps the assembler from working out every address once, and spilling them.
         */
        KB_MEMBER run_share(const tile_params &p, const tile &t, int k) {
            const int thread = kept_in_register(threadIdx.x - (TILE_THREADS - THREADS));
            span = thread % 2 * RUN;
            own_row = thread & -2;
            const int column = (BACKWARD ? t.column : k) + (span << LEAST_SPAN_SHIFT);
            const int rows_left = stored_rows(p) - (BACKWARD ? k : t.column);
            rows = column < (int)p.product.ld_w ? min(rows_left, SCALES >> ACROSS) : 0;
            first_row = (t.group + 1) * stored_rows(p) - rows_left;
            unit = unit_at(p.scales, rows ? column : 0);
        }

        KB_MEMBER int row_of(int i) const {
            return own_row + i / 2 * THREADS + i % 2;
        }

        KB_MEMBER run_place operator()(int i) const {
            return {first_row + min(row_of(i), max(rows, 1) - 1), unit};
        }
    };

    struct fetched_runs {
        stored_runs<run_share::RUNS> runs;
        run_factors<run_share::RUNS> second;

        KB_MEMBER void fetch(const decoder_type &decoder, const run_share &own) {
            decoder.fetch(own, runs);
            decoder.fetch(own, second);
        }
    };

    /* Every trip to shared memory takes long, so all the scales are looked up before one is stored.
     */
    KB_MEMBER void fill(const decoder_type &decoder, const run_share &own, fetched_runs fetched,
                        ring_position<WINDOWS> ring) {
        float values[run_share::RUNS][RUN];
        decoder.with_format(fetched.second, [&](auto take) {
            KB_UNROLL
            for (int i = 0; i < run_share::RUNS * RUN; i++)
                values[i / RUN][i % RUN] = take(fetched.runs.scales[i / RUN], i / RUN);
        });
        barrier_wait(&empty[ring.slot], ring.parity);
        KB_UNROLL
        for (int i = 0; i < run_share::RUNS; i += 2) {
            const int row = own.row_of(i);
            if (row >= SCALES >> run_share::ACROSS)
                break;
            scale *at = windows[ring.slot] + position(row, own.span, run_share::ACROSS);
            KB_UNROLL
            for (int j = 0; j < RUN; j++)
                *(uint32_t *)(at + j * SLICE) =
                    narrow_pair(DTYPE, row < own.rows ? values[i][j] : 0.0F,
                                row + 1 < own.rows ? values[i + 1][j] : 0.0F);
        }
        barrier_arrive(&full[ring.slot]);
    }

    KB_MEMBER void fill_all(const tile_params &p, const decoder_type &decoder, const tile &t, int k,
                            int end, ring_position<WINDOWS> &ring) {
        const int window_k = steps_per_window(p) * TILE_STEP_K;
        fetched_runs next;
        if constexpr (RUN > 1)
            next.fetch(decoder, run_share(p, t, k));
        KB_NO_UNROLL
        for (; k < end; k += window_k, ring.advance(1)) {
            if constexpr (RUN == 1) {
                fill(p, decoder, t, k, ring);
            } else {
                /* These windows are short, so the next one's loads start before this is decoded. */
                const fetched_runs fetched = next;
                if (k + window_k < end)
                    next.fetch(decoder, run_share(p, t, k + window_k));
                fill(decoder, run_share(p, t, k), fetched, ring);
            }
        }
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
