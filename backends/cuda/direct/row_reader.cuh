/* The direct kernels' reader of weights with row blocks, 16-bit scales, zero points or 8-bit codes.
 * reader.cuh has the layout. Each lane loads the one or two scales of its own pieces. */
#ifndef KBIT_CUDA_DIRECT_ROW_READER_CUH
#define KBIT_CUDA_DIRECT_ROW_READER_CUH

#include "backends/cuda/direct/reader.cuh"
#include "backends/cuda/weights/scale_runs.cuh"

template <class Shape> struct row_reader : Shape {
    using Shape::DTYPE;
    using Shape::ROWS;
    using Shape::TRAITS;
    using Shape::UNITS;
    using typename Shape::quarter;
    static constexpr bool HAS_BYTES = TRAITS & TRAITS_OF_BYTE_CODES;
    static constexpr int CHUNKS = HAS_BYTES ? 2 : 1; /* of 16 bytes, in a piece */
    static constexpr int HALVES = HAS_BYTES ? 1 : 2; /* of a piece, that may differ in scale */

    const direct_params &p;
    const run_decoder<DTYPE, TRAITS> decoder;
    const std::conditional_t<HAS_BYTES, byte_decoder<DTYPE>, pair_lookup<DTYPE>> codes;
    const uint32_t row_pieces;
    uint32_t rows[ROWS];

    uint4 words[2][ROWS][CHUNKS];
    stored_runs<ROWS> runs;
    run_factors<ROWS> second;
    uint32_t scales[HALVES][UNITS], shifts[HALVES][UNITS];

    static KB_MEMBER const auto &source_of_codes(const weight_params &weight,
                                                 const table_for<TRAITS> &table) {
        if constexpr (HAS_BYTES)
            return weight;
        else
            return table;
    }

    KB_MEMBER row_reader(const direct_params &params, const table_for<TRAITS> &table)
        : p(params), decoder(params.product.weight, params.scales, table.nested_values),
          codes(source_of_codes(params.product.weight, table)),
          row_pieces((uint32_t)params.product.k >> PIECE_SHIFT) {}

    KB_MEMBER void seek(int group, int column) {
        KB_UNROLL
        for (int i = 0; i < ROWS; i++)
            rows[i] = Shape::stored_row(p.product, group, column, i);
    }

    template <int SIDE> KB_MEMBER void fetch(int step, bool whole_lines = false) {
        const uint32_t piece = min(step * STEP_PIECES + lane_in_quad(), row_pieces - 1);
        const uint32_t unit = unit_at(p.scales, piece << PIECE_SHIFT);
        const auto place = [&](int i) { return run_place{(int)rows[i], unit}; };
        decoder.fetch(place, runs);
        decoder.fetch(place, second);
        KB_UNROLL
        for (int i = 0; i < ROWS; i++) {
            const uint4 *at = (const uint4 *)p.product.weight.codes +
                              (size_t)(rows[i] * row_pieces + piece) * CHUNKS;
            /* Two loads that share their sectors meet in the L1 cache. */
            KB_UNROLL
            for (int chunk = 0; chunk < CHUNKS; chunk++)
                words[SIDE][i][chunk] = HAS_BYTES ? at[chunk] : load_once(at, whole_lines);
        }
    }

    /* As in flat_reader. */
    template <int SIDE> KB_MEMBER void take(uint32_t loaded = 0) {
        KB_UNROLL
        for (int i = 0; i < ROWS * CHUNKS; i++)
            loaded |= words[SIDE][i / CHUNKS][i % CHUNKS].x;
        const bool has_two_spans = p.scales.run_shift;
        decoder.with_format(second, [&](auto take) {
            KB_UNROLL
            for (int i = 0; i < HALVES * ROWS; i += 2) {
                const int half = i / ROWS, row = i % ROWS;
                const uint32_t pair = narrow_pair(DTYPE, take(runs.scales[row], row),
                                                  take(runs.scales[row + 1], row + 1));
                scales[half][row / 2] = half && !has_two_spans ? scales[0][row / 2] : pair;
            }
        });
        KB_UNROLL
        for (int i = 0; i < HALVES * ROWS && !HAS_BYTES; i += 2) {
            const int half = i / ROWS, row = i % ROWS;
            const uint32_t pair = narrow_pair(DTYPE, decoder.take_shift(runs.zero_points[row]),
                                              decoder.take_shift(runs.zero_points[row + 1]));
            shifts[half][row / 2] = half && !has_two_spans ? shifts[0][row / 2] : pair;
        }
        scales[0][0] = __shfl_sync(0xffffffffU, scales[0][0], loaded * WARP + lane_id());
    }

    template <int SIDE> KB_MEMBER quarter decode(int word) const {
        const int half = word / 2 % HALVES;
        quarter decoded;
        KB_UNROLL
        for (int i = 0; i < 4 * ROWS; i++) {
            const int pair = i / ROWS, row = i % ROWS;
            uint32_t values;
            if constexpr (HAS_BYTES)
                values = codes(chunk_word(words[SIDE][row][word / 2], word % 2 * 2 + pair / 2), 0,
                               byte_pair_selector(pair % 2 * 2, pair % 2 * 2 + 1));
            else
                values = add_half<DTYPE>(
                    codes(chunk_word(words[SIDE][row][0], word), byte_selector(pair)),
                    shifts[half][row / 2], row % 2);
            decoded.a[pair / 2][row / 2][pair % 2 * 2 + row % 2] =
                multiply_by_half<DTYPE>(values, scales[half][row / 2], row % 2);
        }
        return decoded;
    }
};

template <int DTYPE, bool TURING, int UNITS, uint32_t TRAITS>
using reader_for = std::conditional_t<TRAITS == FLAT_TRAITS,
                                      flat_reader<reader_shape<DTYPE, TURING, UNITS, TRAITS>>,
                                      row_reader<reader_shape<DTYPE, TURING, UNITS, TRAITS>>>;

#endif
