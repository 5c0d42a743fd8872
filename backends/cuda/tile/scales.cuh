/* The scales of a 4-bit tile, which three producer warps decode into a ring of their own.
 *
 * A window holds 1024 scales: several steps of the tile's K. A thread takes a run of them in
 * two neighbouring stored rows. Neighbouring lanes take the neighbouring runs of a row, because a
 * load costs the shared memory pipe one cycle for each cache line that it touches, and decoding the
 * weights needs those cycles. */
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

    /* Backward, a consumer lane wants rows 8 i + 2 t and the next, for all i, side by side. The row
     * is even. */
    static KB_MEMBER int position(int row, int place, int across) {
        if constexpr (BACKWARD)
            return (((row >> 6) << across) + place) * SLICE + (row & 6) * 8 + (row >> 2 & 14);
        return place * SLICE + row;
    }

    using decoder_type = run_decoder<DTYPE, TRAITS>;

    KB_MEMBER void store(scale *at, float first, float second) {
        if constexpr (DTYPE == GPU_F32)
            *(float2 *)at = make_float2(first, second);
        else
            *(uint32_t *)at = narrow_pair(DTYPE, first, second);
    }

    static constexpr int THREADS = WARPS * WARP;
    static constexpr int EACH = 2 * ((SCALES / RUN / 2 + THREADS - 1) / THREADS); /* runs */

    /* A thread's share of one window. Make one for each use: the shuffle keeps the assembler from
     * working out every address once, and spilling them. */
    struct share {
        int across; /* log2 of the scales of a row */
        int span, own_row, stride;
        int rows; /* of the window that lie in the matrix */
        int first_row;
        uint32_t unit;

        KB_MEMBER share(const tile_params &p, const tile &t, int k)
            : across(BACKWARD && RUN == 1 ? 1 + p.fine_scales : 3) {
            const int first = kept_in_register(threadIdx.x - (TILE_THREADS - THREADS)) * RUN;
            span = first & ((1 << across) - 1);
            own_row = 2 * (first >> across);
            stride = 2 * THREADS * RUN >> across;
            const int column = (BACKWARD ? t.column : k) + (span << p.scales.span_shift);
            const int rows_left = stored_rows(p) - (BACKWARD ? k : t.column);
            rows = column < (int)p.product.ld_w ? min(rows_left, SCALES >> across) : 0;
            first_row = (t.group + 1) * stored_rows(p) - rows_left;
            unit = unit_at(p.scales, rows ? column : 0);
        }

        KB_MEMBER int row_of(int i) const {
            return own_row + i / 2 * stride + i % 2;
        }

        KB_MEMBER run_place operator()(int i) const {
            return {first_row + min(row_of(i), max(rows, 1) - 1), unit};
        }
    };

    struct stored_share {
        stored_runs<EACH> runs;
        run_factors<EACH> second;

        KB_MEMBER void fetch(const decoder_type &decoder, const share &own) {
            decoder.fetch(own, runs);
            decoder.template fetch<false>(own, second);
        }
    };

    /* Decodes the window that starts at k. Outside the matrix a scale is zero, whatever the box of
     * weights holds there. Every trip to shared memory takes long, so all the scales are looked up
     * before one is stored. */
    KB_MEMBER void fill(const tile_params &p, const decoder_type &decoder, const tile &t, int k,
                        stored_share stored, ring_position<WINDOWS> ring) {
        const share own(p, t, k);
        float values[EACH][RUN];
        decoder.with_format(stored.second, [&](auto take) {
            KB_UNROLL
            for (int i = 0; i < EACH * RUN; i++)
                values[i / RUN][i % RUN] = take(stored.runs.scales[i / RUN], i / RUN);
        });
        if (RUN == 1 && decoder.has(decoder.weight, TRAIT_NESTED_OFFSETS))
            decoder.add_offsets(own, values);
        barrier_wait(&empty[ring.slot], ring.parity);
        KB_UNROLL
        for (int i = 0; i < EACH; i += 2) {
            const int row = own.row_of(i);
            if (i + 2 == EACH && row >= SCALES >> own.across)
                break;
            scale *at = windows[ring.slot] + position(row, own.span, own.across);
            KB_UNROLL
            for (int j = 0; j < RUN; j++)
                store(at + j * SLICE, row < own.rows ? values[i][j] : 0.0F,
                      row + 1 < own.rows ? values[i + 1][j] : 0.0F);
            if (HAS_ZEROS)
                store(at + PLANE, decoder.take_shift(stored.runs.zero_points[i]),
                      decoder.take_shift(stored.runs.zero_points[i + 1]));
        }
        barrier_arrive(&full[ring.slot]);
    }

    /* Windows of runs are short, so the loads for the next start before this one is decoded. */
    KB_MEMBER void fill_all(const tile_params &p, const decoder_type &decoder, const tile &t, int k,
                            int end, ring_position<WINDOWS> &ring) {
        const int window_k = steps_per_window(p) * TILE_STEP_K;
        stored_share next;
        if (RUN > 1)
            next.fetch(decoder, share(p, t, k));
        KB_NO_UNROLL
        for (; k < end; k += window_k, ring.advance(1)) {
            if (RUN == 1)
                next.fetch(decoder, share(p, t, k));
            const stored_share stored = next;
            if (RUN > 1 && k + window_k < end)
                next.fetch(decoder, share(p, t, k + window_k));
            fill(p, decoder, t, k, stored, ring);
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
