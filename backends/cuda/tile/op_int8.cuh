/* int8 weights as operand A of a tile. The sums are stored as they are, or are rescaled and get
 * their outlier columns or a low-rank term added while they are still in registers. */
#ifndef KBIT_CUDA_TILE_OP_INT8_CUH
#define KBIT_CUDA_TILE_OP_INT8_CUH

#include "backends/cuda/rounded/term.cuh"
#include "backends/cuda/tile/pipeline.cuh"
#include "backends/gpu/kernels/int8_product.h"

template <class Shape> struct tile_int8 : Shape {
    using Shape::HEIGHT;
    using typename Shape::engine;
    using sum_type = int32_t;
    static_assert(Shape::STEPS == 1);

    static constexpr tile_op OP = TILE_INT8;
    static constexpr bool GROUPED = false;
    static constexpr int STAGE_K = TILE_ROW_BYTES;
    static constexpr int W_BOX_ROWS = TILE_WIDTH;
    static constexpr int W_BOX_BYTES = TILE_ROW_BYTES;
    static constexpr int X_BOXES = 1;
    static constexpr int COPY_WARPS = 2;
    static constexpr int ASSISTANTS = (PRODUCER_WARPS - COPY_WARPS) * WARP;
    static constexpr int OUTLIER_BATCH = 16;

    /* What the end of a tile needs, with one batch of the outlier columns or of the term. The
     * assistants fetch it, and the first batch, while the tile is multiplied. */
    struct shared {
        union {
            struct {
                float x[OUTLIER_BATCH][HEIGHT];
                float w[OUTLIER_BATCH][TILE_WIDTH];
            };
            term_batch<HEIGHT> term;
        };
        float x_absmax[HEIGHT];
        int8_column columns[TILE_WIDTH];
        int outliers;
        uint64_t full, empty;
    };

    int warp;
    uint32_t parity = 0;

    KB_MEMBER tile_int8(const tile_params &, const shared &) : warp(warp_id()) {}

    static KB_MEMBER void start_barriers(shared &memory) {
        barrier_init(&memory.full, ASSISTANTS);
        barrier_init(&memory.empty, CONSUMERS);
    }

    static KB_MEMBER void make_tables(const tile_params &, shared &) {}
    static KB_MEMBER void prefetch(const tile_params &, const schedule<HEIGHT> &) {}

    static KB_MEMBER int2 weight_box(const tile_params &, const tile &t, int stage) {
        return make_int2(stage * STAGE_K, t.column);
    }

    /* Sixteen threads share a column, and their loads do not wait for each other. */
    template <int THREADS>
    static KB_MEMBER void gather_outliers(const int8_product_params &p, const tile &t, int thread,
                                          int first, int outliers, shared &memory) {
        constexpr int TEAM = 16;
        const int lane = thread % TEAM;
        KB_NO_UNROLL
        for (int i = thread / TEAM; i < min(outliers - first, OUTLIER_BATCH); i += THREADS / TEAM) {
            const int64_t k = p.indices[first + i];
            KB_UNROLL
            for (int row = 0; row < TILE_WIDTH; row += TEAM)
                memory.w[i][row + lane] = p.w[min_i64(t.column + row + lane, p.n - 1) * p.ld_w + k];
            const auto gather_x = [&](int dtype) {
                KB_UNROLL_8
                for (int row = 0; row < HEIGHT; row += TEAM)
                    memory.x[i][row + lane] =
                        load_value(dtype, p.x, (t.row + min(row + lane, t.rows - 1)) * p.ld_x + k);
            };
            if (p.dtype == GPU_F32)
                gather_x(GPU_F32);
            else
                gather_x(p.dtype);
        }
    }

    static KB_MEMBER void assist(const tile_params &params, const schedule<HEIGHT> &work,
                                 shared &memory) {
        const int8_product_params &p = params.int8;
        if (p.product)
            return;
        wait_for_inputs();
        const int thread = threadIdx.x - (TILE_THREADS - ASSISTANTS);
        const int outliers = p.outlier_count ? (int)*p.outlier_count : 0;
        uint32_t turn = 1;
        work.for_each_tile([&](const tile &t) {
            barrier_wait(&memory.empty, turn);
            turn ^= 1;
            if (thread == 0)
                memory.outliers = outliers;
            KB_UNROLL
            for (int row = 0; row < HEIGHT; row += ASSISTANTS)
                if (row + thread < HEIGHT)
                    memory.x_absmax[row + thread] =
                        p.x_absmax[t.row + min(row + thread, t.rows - 1)];
            KB_UNROLL
            for (int column = 0; column < TILE_WIDTH; column += ASSISTANTS)
                memory.columns[column + thread] =
                    int8_column_of(&p, min(t.column + column + thread, params.width - 1));
            gather_outliers<ASSISTANTS>(p, t, thread, 0, outliers, memory);
            if (p.rank)
                memory.term.template fetch<ASSISTANTS>(p, t, thread, 0);
            barrier_arrive(&memory.full);
        });
    }

    template <class Stage>
    static KB_MEMBER void begin_tile(const tile_params &, const Stage &, shared &) {}

    template <class Cursor>
    KB_MEMBER void multiply_stage(const tile_params &, Cursor &cursor, shared &,
                                  int32_t (&sums)[HEIGHT / 2]) const {
        engine::multiply_int8(sums, cursor.stage().w, warp, cursor.stage().x[0]);
        cursor.release_earlier();
        cursor.advance();
    }

    /* This lane has that column of the tile, and the one eight further. */
    KB_MEMBER int own_column() const {
        return warp * 16 + quad_id();
    }

    KB_MEMBER void add_outliers(const int8_product_params &p, const tile &t, shared &memory,
                                float (&values)[HEIGHT / 2]) const {
        const int outliers = memory.outliers;
        for (int first = 0; first < outliers; first += OUTLIER_BATCH) {
            const int count = min(outliers - first, OUTLIER_BATCH);
            if (first > 0) {
                consumer_barrier();
                gather_outliers<CONSUMERS>(p, t, threadIdx.x, first, outliers, memory);
                consumer_barrier();
            }
            KB_NO_UNROLL
            for (int outlier = 0; outlier < count; outlier++) {
                const float *w = &memory.w[outlier][own_column()];
                const float2 *x = (const float2 *)memory.x[outlier] + lane_in_quad();
                KB_UNROLL
                for (int i = 0; i < HEIGHT / 2; i++)
                    values[i] = f32_fma(i % 2 ? x[i / 4 * 4].y : x[i / 4 * 4].x, w[i % 4 / 2 * 8],
                                        values[i]);
            }
        }
    }

    KB_MEMBER void add_term(const int8_product_params &p, const tile &t, term_batch<HEIGHT> &term,
                            float (&values)[HEIGHT / 2]) const {
        KB_NO_UNROLL
        for (int rank = 0; rank < p.rank; rank += 16) {
            if (rank > 0 && rank % term.RANKS == 0) {
                consumer_barrier();
                term.template fetch<CONSUMERS>(p, t, threadIdx.x, rank);
                consumer_barrier();
            }
            if (p.dtype == GPU_F16)
                term.template multiply<GPU_F16>(p.transposed, warp, rank % term.RANKS, values);
            else
                term.template multiply<GPU_BF16>(p.transposed, warp, rank % term.RANKS, values);
        }
    }

    template <class Value>
    KB_MEMBER void store_words(Value *out, int64_t ld, int width, const tile &t,
                               const Value (&values)[HEIGHT / 2], uint32_t owned) const {
        const int column = t.column + own_column();
        const int row = 2 * lane_in_quad();
        out += (t.row + row) * ld + column;
        KB_UNROLL
        for (int octet = 0; octet < HEIGHT / 8; octet++, out += 8 * ld) {
            KB_UNROLL
            for (int i = 0; i < 4; i++)
                if ((owned >> octet & 1) && row + 8 * octet + i % 2 < t.rows &&
                    column + i / 2 * 8 < width)
                    out[i % 2 * ld + i / 2 * 8] = values[4 * octet + i];
        }
    }

    /* Neighbouring quads swap halves, so that each lane has two neighbouring columns. */
    template <int DTYPE>
    KB_MEMBER void store_halves(const int8_product_params &p, const tile &t,
                                const float (&values)[HEIGHT / 2], uint32_t owned) const {
        const bool odd = quad_id() % 2;
        const int column = t.column + own_column() + (odd ? 7 : 0);
        store_pairs<HEIGHT>(
            (uint16_t *)p.y, p.ld_y, (int)p.n, t, column, owned, [&](int octet, auto *out) {
                const uint32_t near = narrow_pair(DTYPE, values[4 * octet], values[4 * octet + 1]);
                const uint32_t far =
                    narrow_pair(DTYPE, values[4 * octet + 2], values[4 * octet + 3]);
                const uint32_t other = shuffle_xor(odd ? near : far, 4);
                const uint32_t left = odd ? other : near;
                const uint32_t right = odd ? far : other;
                out[0] = as_halves(low_halves(left, right));
                out[1] = as_halves(high_halves(left, right));
            });
    }

    KB_MEMBER void store(const tile_params &params, const tile &t, shared &memory,
                         int32_t (&sums)[HEIGHT / 2], uint32_t owned) {
        const int8_product_params &p = params.int8;
        if (p.product) {
            store_words(p.product, p.ld_product, params.width, t, sums, owned);
            return;
        }
        barrier_wait(&memory.full, parity);
        parity ^= 1;
        float values[HEIGHT / 2];
        KB_UNROLL
        for (int i = 0; i < HEIGHT / 2; i++)
            values[i] =
                int8_row_scaled(sums[i], memory.x_absmax[i / 4 * 8 + 2 * lane_in_quad() + i % 2]);
        add_outliers(p, t, memory, values);
        KB_UNROLL
        for (int i = 0; i < HEIGHT / 2; i++)
            values[i] = int8_output(memory.columns[own_column() + i % 4 / 2 * 8], values[i]);
        add_term(p, t, memory.term, values);
        barrier_arrive(&memory.empty);
        if (p.dtype == GPU_F32)
            store_words((float *)p.y, p.ld_y, params.width, t, values, owned);
        else if (p.dtype == GPU_F16)
            store_halves<GPU_F16>(p, t, values, owned);
        else
            store_halves<GPU_BF16>(p, t, values, owned);
    }
};

#endif
