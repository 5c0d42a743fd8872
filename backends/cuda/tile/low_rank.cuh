/* A low-rank term as further steps along K, so that it meets the sums while they are in registers.
 * A stage holds 16 of its ranks: `low` where x would be, and the adapter where the weights would.
 */
#ifndef KBIT_CUDA_TILE_LOW_RANK_CUH
#define KBIT_CUDA_TILE_LOW_RANK_CUH

#include "backends/cuda/tile/pipeline.cuh"

template <class Engine, int DTYPE, bool BACKWARD> struct low_rank_term {
    static constexpr int RANK_BYTES = 2 * TILE_TERM_RANK;
    static constexpr int ADAPTER_BYTES = TILE_WIDTH * RANK_BYTES;
    /* Backward, the columns run along the adapter's rows, and take two boxes. */
    static constexpr int BOX_COLUMNS = TILE_ROW_BYTES / 2, BOX_BYTES = ADAPTER_BYTES / 2;

    template <class Stage>
    static KB_MEMBER void copy(const tile_params &p, const tile &t, int index, Stage &stage,
                               uint64_t *full) {
        static_assert(sizeof stage.w >= ADAPTER_BYTES);
        Engine::begin_copies(full, ADAPTER_BYTES + p.tile_rows * TILE_ROW_BYTES);
        Engine::copy_mapped(p.low, make_int2(index * RANK_BYTES, t.row), stage.x[0], full);
        KB_UNROLL
        for (int box = 0; box < 1 + BACKWARD; box++) {
            const int2 corner =
                BACKWARD ? make_int2(2 * t.column + box * TILE_ROW_BYTES, index * TILE_TERM_RANK)
                         : make_int2(index * RANK_BYTES, t.column);
            Engine::copy_mapped(p.adapter, corner, stage.w + box * BOX_BYTES, full);
        }
    }

    /* This lane's operand rows are that column of the tile and the next. */
    template <class Stage, int SUMS>
    static KB_MEMBER void multiply(const Stage &stage, int column, float (&sums)[SUMS]) {
        const auto word = [&](int rank, int side) {
            const int at = BACKWARD ? column / BOX_COLUMNS * BOX_BYTES +
                                          swizzled<TILE_ROW_BYTES>((rank + side) * TILE_ROW_BYTES +
                                                                   column % BOX_COLUMNS * 2)
                                    : swizzled<RANK_BYTES>((column + side) * RANK_BYTES + rank * 2);
            return *(const uint32_t *)(stage.w + at);
        };
        uint32_t a[4];
        KB_UNROLL
        for (int half = 0; half < 2; half++) {
            const int rank = 8 * half + 2 * lane_in_quad();
            const uint32_t first = word(rank, 0), second = word(rank, 1);
            a[2 * half] = BACKWARD ? low_halves(first, second) : first;
            a[2 * half + 1] = BACKWARD ? high_halves(first, second) : second;
        }
        Engine::template multiply<DTYPE>(sums, a, stage.x[0]);
        Engine::finish_multiplying(sums);
    }
};

#endif
