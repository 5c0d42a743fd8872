/* int8 weights as operand A of a tile. The sums are stored as they are, or are rescaled and get
 * their outlier columns added while they are still in registers. */
#ifndef KBIT_CUDA_TILE_INT8_CUH
#define KBIT_CUDA_TILE_INT8_CUH

#include "backends/cuda/tile_kernel.cuh"
#include "backends/gpu/kernels/int8_product.h"

template <class Shape> struct tile_int8 : Shape {
    using Shape::HEIGHT;
    using typename Shape::engine;
    using sum_type = int32_t;
    static_assert(Shape::STEPS == 1);

    static constexpr tile_op OP = TILE_INT8;
    static constexpr bool GROUPED = false;
    static constexpr int STAGE_DEPTH = TILE_ROW_BYTES;
    static constexpr int W_BOX_ROWS = TILE_WIDTH;
    static constexpr int W_BOX_BYTES = TILE_ROW_BYTES;
    static constexpr int X_BOXES = 1;
    static constexpr int COPY_WARPS =
        Shape::STAGES < PRODUCER_WARPS ? Shape::STAGES : PRODUCER_WARPS;
    static constexpr int OUTLIER_BATCH = 16;

    /* A batch of outlier columns of both operands. */
    struct shared {
        float x[OUTLIER_BATCH][HEIGHT];
        float w[OUTLIER_BATCH][TILE_WIDTH];
    };

    int warp;

    KB_MEMBER tile_int8(const tile_params &, const shared &) : warp(warp_id()) {}

    static KB_MEMBER void start(const tile_params &, shared &) {}

    static KB_MEMBER int2 weight_box(const tile_params &, const tile &t, int stage) {
        return make_int2(stage * STAGE_DEPTH, t.column);
    }

    static KB_MEMBER void assist(const tile_params &, const schedule<HEIGHT> &, shared &) {}

    template <class Stage, class Release>
    KB_MEMBER void multiply_stage(const tile_params &, const Stage &stage, const shared &,
                                  int32_t (&sums)[HEIGHT / 2], Release release) const {
        engine::multiply_int8(sums, stage.w, warp, stage.x[0]);
        release();
    }

    /* This lane has that column of the tile, and the one eight further. */
    KB_MEMBER int own_column() const {
        return warp * 16 + quad_id();
    }

    static KB_MEMBER void gather_outliers(const int8_product_params &p, const tile &t,
                                          const int64_t *indices, int count, shared &memory) {
        /* A thread keeps to one outlier column, so that its loads do not wait for each other. */
        constexpr int ROWS = CONSUMERS / OUTLIER_BATCH;
        const int outlier = threadIdx.x / ROWS;
        const int first = threadIdx.x % ROWS;
        const int64_t k = indices[min(outlier, count - 1)];
        float w[TILE_WIDTH / ROWS], x[HEIGHT / ROWS];
        KB_UNROLL
        for (int i = 0; i < TILE_WIDTH / ROWS; i++)
            w[i] = p.w[min_i64(t.column + first + i * ROWS, p.n - 1) * p.ld_w + k];
        const auto load_x = [&](int dtype) {
            KB_UNROLL
            for (int i = 0; i < HEIGHT / ROWS; i++)
                x[i] = load_value(dtype, p.x,
                                  (t.row + min(first + i * ROWS, t.rows - 1)) * p.ld_x + k);
        };
        if (p.dtype == GPU_F32)
            load_x(GPU_F32);
        else
            load_x(p.dtype);
        consumer_barrier();
        KB_UNROLL
        for (int i = 0; i < TILE_WIDTH / ROWS; i++)
            memory.w[outlier][first + i * ROWS] = w[i];
        KB_UNROLL
        for (int i = 0; i < HEIGHT / ROWS; i++)
            memory.x[outlier][first + i * ROWS] = x[i];
        consumer_barrier();
    }

    KB_MEMBER void add_outliers(const int8_product_params &p, const tile &t, shared &memory,
                                float (&values)[HEIGHT / 2]) const {
        const int outliers = p.outlier_count ? (int)*p.outlier_count : 0;
        for (int first = 0; first < outliers; first += OUTLIER_BATCH) {
            const int count = min(outliers - first, OUTLIER_BATCH);
            gather_outliers(p, t, p.indices + first, count, memory);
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
    KB_MEMBER void store_halves(const int8_product_params &p, const tile &t,
                                const float (&values)[HEIGHT / 2], uint32_t owned) const {
        const bool odd = quad_id() % 2;
        const int column = t.column + own_column() + (odd ? 7 : 0);
        store_pairs<HEIGHT>(
            (uint16_t *)p.y, p.ld_y, (int)p.n, t, column, owned, [&](int octet, auto *out) {
                const uint32_t near =
                    narrow_pair(p.dtype, values[4 * octet], values[4 * octet + 1]);
                const uint32_t far =
                    narrow_pair(p.dtype, values[4 * octet + 2], values[4 * octet + 3]);
                const uint32_t other = shuffle_xor(odd ? near : far, 4);
                const uint32_t left = odd ? other : near;
                const uint32_t right = odd ? far : other;
                out[0] = as_halves(low_halves(left, right));
                out[1] = as_halves(high_halves(left, right));
            });
    }

    KB_MEMBER void store(const tile_params &params, const tile &t, shared &memory,
                         int32_t (&sums)[HEIGHT / 2], uint32_t owned) const {
        const int8_product_params &p = params.int8;
        if (p.product) {
            store_words(p.product, p.ld_product, params.width, t, sums, owned);
            return;
        }
        int8_column columns[2];
        KB_UNROLL
        for (int i = 0; i < 2; i++)
            columns[i] = int8_column_of(&p, min(t.column + own_column() + 8 * i, params.width - 1));
        float values[HEIGHT / 2];
        KB_UNROLL
        for (int i = 0; i < HEIGHT / 2; i++) {
            const int row = min(i / 4 * 8 + 2 * lane_in_quad() + i % 2, t.rows - 1);
            values[i] = int8_row_scaled(sums[i], p.x_absmax[t.row + row]);
        }
        add_outliers(p, t, memory, values);
        KB_UNROLL
        for (int i = 0; i < HEIGHT / 2; i++)
            values[i] = int8_output(columns[i % 4 / 2], values[i]);
        if (p.dtype == GPU_F32)
            store_words((float *)p.y, p.ld_y, params.width, t, values, owned);
        else
            store_halves(p, t, values, owned);
    }
};

#endif
