/* The direct kernels compute x · Wᵀ with weights that go from global memory straight to registers,
 * one step ahead of their use. Shared memory is then free for the table and for x, and nothing
 * here needs more than Turing has.
 *
 * The weights are operand A of mma.sync, and the order along K is free. In a step of 128 values,
 * lane t of quad g holds values [32 t, 32 t + 32) of 2 UNITS neighbouring weight rows, from row
 * 2 UNITS g of its warp's on. So its results are neighbouring output columns. */
#ifndef KBIT_CUDA_DIRECT_READER_CUH
#define KBIT_CUDA_DIRECT_READER_CUH

#include "backends/cuda/weights/scale_decoder.cuh"

#include "backends/cuda/direct/params.h"

constexpr int PIECE_SHIFT = DIRECT_PIECE_SHIFT;
constexpr int STEP_PIECES = DIRECT_STEP_K >> PIECE_SHIFT;

/* A constant that a lambda can take, to index registers. */
template <int SIDE> struct side {
    constexpr KB_MEMBER operator int() const {
        return SIDE;
    }
};

template <int DTYPE_, bool TURING_, int UNITS_, uint32_t TRAITS_> struct reader_shape {
    static constexpr int DTYPE = DTYPE_, UNITS = UNITS_, ROWS = 2 * UNITS;
    static constexpr bool TURING = TURING_;
    static constexpr uint32_t TRAITS = TRAITS_;

    static KB_MEMBER int own_column() {
        return ROWS * quad_id();
    }

    /* Past the edges a lane repeats the last row or piece, whose product is not stored or meets
     * zeros of x. */
    static KB_MEMBER uint32_t stored_row(const matmul_params &p, int group, int column, int i) {
        return group * (int)p.width + min(column + own_column() + i, (int)p.width - 1);
    }

    /* A quarter of a step: eight values of each lane, which are two operands for each unit. */
    struct quarter {
        uint32_t a[2][UNITS][4];

        /* x has the matching eight values of row g of a batch. Sum 2 i + j of a unit is then that
         * of its weight row i and row 2 t + j of the batch. */
        KB_MEMBER void multiply(uint4 x, float (&sums)[UNITS][4]) const {
            KB_UNROLL
            for (int i = 0; i < 2 * UNITS; i++) {
                const int half = i / UNITS, unit = i % UNITS;
                const uint32_t b0 = chunk_word(x, 2 * half), b1 = chunk_word(x, 2 * half + 1);
                if constexpr (TURING)
                    mma_on_turing(sums[unit], a[half][unit], b0, b1);
                else
                    mma<DTYPE>(sums[unit], a[half][unit], b0, b1);
            }
        }
    };
};

/* For the formats of FLAT_TRAITS. row_reader.cuh has the reader of the others. */
template <class Shape> struct flat_reader : Shape {
    using Shape::DTYPE;
    using Shape::ROWS;
    using Shape::UNITS;
    using typename Shape::quarter;

    const direct_params &p;
    const scale_decoder<> decoder;
    const pair_lookup<DTYPE> lookup;
    const uint32_t row_pieces;
    uint32_t first_piece[ROWS]; /* of each row */

    /* Steps come in pairs: the words of one SIDE are in use while the other's are on their way. A
     * quad loads four scales of each row at once, which unless they are fine serve both sides. */
    uint4 words[2][ROWS];
    stored_scale next_scales[ROWS];
    uint32_t quad_scales[UNITS], scales[UNITS]; /* a word holds those of a unit's two rows */

    KB_MEMBER flat_reader(const direct_params &params, const pair_table &table)
        : p(params), decoder(params.product.weight, table.nested_values), lookup(table),
          row_pieces((uint32_t)params.product.k >> PIECE_SHIFT) {
        KB_UNROLL
        for (int i = 0; i < ROWS; i++)
            next_scales[i] = decoder.blank();
    }

    KB_MEMBER void seek(int group, int column) {
        KB_UNROLL
        for (int i = 0; i < ROWS; i++)
            first_piece[i] = Shape::stored_row(p.product, group, column, i) * row_pieces;
    }

    /* A step is half a line of each row. Whole lines keep memory busier in a long GEMM, but delay a
     * first step. */
    template <int SIDE> KB_MEMBER void fetch(int step, bool whole_lines = false) {
        const weight_params &weight = p.product.weight;
        const uint32_t piece = min(step * STEP_PIECES + lane_in_quad(), row_pieces - 1);
        /* The scales go first: after the words, their branch would make the warp wait. */
        if (SIDE == 0 || p.fine_scales) {
            const uint32_t own =
                p.fine_scales ? piece : min(piece + lane_in_quad(), row_pieces - 1);
            KB_UNROLL
            for (int i = 0; i < ROWS; i++)
                decoder.fetch((first_piece[i] + own) >> (weight.block_shift - PIECE_SHIFT),
                              next_scales[i]);
        }
        KB_UNROLL
        for (int i = 0; i < ROWS; i++)
            words[SIDE][i] =
                load_once((const uint4 *)weight.codes + (first_piece[i] + piece), whole_lines);
    }

    /* Before the next fetch. A warp can only wait for all its loads at once, so by then it must
     * have used each of this side's: these words, and any that the caller adds in `loaded`. They go
     * into the bits of a lane's number that the shuffle ignores. */
    template <int SIDE> KB_MEMBER void take(uint32_t loaded = 0) {
        KB_UNROLL
        for (int i = 0; i < ROWS; i++)
            loaded |= words[SIDE][i].x;
        if (SIDE == 0 || p.fine_scales) {
            KB_UNROLL
            for (int unit = 0; unit < UNITS; unit++)
                quad_scales[unit] = narrow_pair(DTYPE, decoder.finish(next_scales[2 * unit]),
                                                decoder.finish(next_scales[2 * unit + 1]));
        }
        const int holder = p.fine_scales ? lane_in_quad() : lane_in_quad() / 2 + 2 * SIDE;
        KB_UNROLL
        for (int unit = 0; unit < UNITS; unit++)
            scales[unit] = __shfl_sync(0xffffffffU, quad_scales[unit], loaded * WARP + holder, 4);
    }

    template <int SIDE> KB_MEMBER quarter decode(int word) const {
        quarter decoded;
        KB_UNROLL
        for (int i = 0; i < 4 * ROWS; i++) {
            const int byte = i / ROWS, row = i % ROWS;
            decoded.a[byte / 2][row / 2][byte % 2 * 2 + row % 2] = multiply_by_half<DTYPE>(
                lookup(chunk_word(words[SIDE][row], word), byte_selector(byte)), scales[row / 2],
                row % 2);
        }
        return decoded;
    }
};

/* Four neighbouring columns of y, from some row on. */
template <int DTYPE> struct output_run {
    uint16_t *first;
    int64_t ld;
    int valid;
    bool is_whole;
    float bias[4] = {};

    KB_MEMBER output_run(const matmul_params &p, int group, int row, int column)
        : first((uint16_t *)p.y + row * p.ld_y + column), ld(p.ld_y), valid((int)p.width - column),
          is_whole(valid >= 4 && is_aligned(p.y, sizeof(uint2)) && p.ld_y % 4 == 0) {
        KB_UNROLL
        for (int i = 0; i < 4; i++)
            if (p.bias && i < valid)
                bias[i] = load_value(DTYPE, p.bias, group * p.width + column + i);
    }

    KB_MEMBER void store(int row, float4 sums) const {
        const uint2 packed = make_uint2(narrow_pair(DTYPE, sums.x + bias[0], sums.y + bias[1]),
                                        narrow_pair(DTYPE, sums.z + bias[2], sums.w + bias[3]));
        uint16_t *at = first + row * ld;
        if (is_whole) {
            *(uint2 *)at = packed;
            return;
        }
        KB_UNROLL
        for (int i = 0; i < 4; i++)
            if (i < valid)
                at[i] = (uint16_t)((i < 2 ? packed.x : packed.y) >> (i % 2 * 16));
    }
};

/* Of two units from `unit` on, a lane's four columns for row 2 t + j of the batch. */
template <int UNITS> KB_FN float4 run_of(const float (&sums)[UNITS][4], int unit, int j) {
    return make_float4(sums[unit][j], sums[unit][2 + j], sums[unit + 1][j], sums[unit + 1][2 + j]);
}

#endif
