/* Rounds columns of the weights, for the backward product. A first launch measures them, and a
 * second one decodes them again and writes the codes.
 *
 * A warp walks down one band of a strip of 64 columns, 64 rows at a time, and waits for no other. A
 * lane has 16 rows of eight columns. It interleaves the codes of neighbouring rows before it
 * decodes them, which is all the transposing that is needed. */
#ifndef KBIT_CUDA_ROUNDED_COLUMNS_CUH
#define KBIT_CUDA_ROUNDED_COLUMNS_CUH

#include "backends/cuda/rounded/rotation.cuh"
#include "backends/cuda/rounded/weights.cuh"
#include "backends/gpu/kernels/reduce.h"
#include "backends/gpu/kernels/rounded_line.h"

constexpr int LANE_COLUMNS = ROUNDING_STRIP / 8;

/* A warp's scales, with a word for each two rows. A slot is one span of one tile, so they serve
 * four tiles if a tile has one span, and one if it has four. */
template <int SOURCE> struct strip_scales {
    static constexpr int SLOTS = ROUNDING_STRIP / GPU_RUN;

    alignas(16) uint32_t scales[SLOTS][WARP];
    alignas(16) uint32_t shifts[SOURCE == ROUND_NIBBLES ? SLOTS : 1][WARP];

    /* A tile has 1 << span_bits spans. Rows past the last get scales of zero. */
    KB_MEMBER void fill(const rounding_params &p, int row, uint32_t column, int span_bits) {
        const auto own_row = [&](int slot) {
            return row + (slot >> span_bits) * ROTATION + 2 * lane_id();
        };
        int64_t rows[2 * SLOTS];
        uint32_t blocks[2 * SLOTS];
        KB_UNROLL
        for (int i = 0; i < 2 * SLOTS; i++) {
            const uint32_t at = column + (i / 2 * ROUNDING_STRIP >> span_bits) % ROUNDING_STRIP;
            rows[i] = (uint32_t)min(own_row(i / 2), (int)p.length - 2) + i % 2;
            blocks[i] = block_of_run(&p.weight, min(at, p.weight.row_length - 1));
        }
        block_scale loaded[2 * SLOTS];
        load_scales<SOURCE>(p.weight, rows, blocks, loaded);
        __syncwarp();
        KB_UNROLL
        for (int slot = 0; slot < SLOTS; slot++) {
            const pair_scale pair = pair_scale_of(loaded[2 * slot], loaded[2 * slot + 1]);
            scales[slot][lane_id()] = own_row(slot) < (int)p.length ? pair.scales : 0;
            if constexpr (SOURCE == ROUND_NIBBLES)
                shifts[slot][lane_id()] = pair.shifts;
        }
        __syncwarp();
    }
};

template <int SOURCE> struct column_tile {
    static constexpr bool BYTES = SOURCE == ROUND_BYTES;
    using stored_run = std::conditional_t<BYTES, uint2, uint32_t>;

    stored_run codes[GPU_RUN];
    pair_scale scales[GPU_RUN / 2];

    /* 1 if the table decodes a byte's low nibble second. */
    static KB_MEMBER int order_of(const weight_params &weight) {
        return !BYTES && !(weight.traits & TRAIT_LOW_NIBBLE_FIRST);
    }

    /* Past the last row and column it repeats the last ones. */
    KB_MEMBER void load_codes(const rounding_params &p, int row, uint32_t column) {
        const weight_params &weight = p.weight;
        const uint32_t pitch = BYTES ? weight.row_length : weight.row_length / 2;
        const uint8_t *first = packed_codes(
            &weight, BYTES, min(row + lane_in_quad() * GPU_RUN, (int)p.length - GPU_RUN),
            min(column + quad_id() * LANE_COLUMNS, weight.row_length - LANE_COLUMNS));
        KB_UNROLL
        for (int i = 0; i < GPU_RUN; i++)
            codes[i] = *(const stored_run *)(first + (uint64_t)(i ^ order_of(weight)) * pitch);
    }

    KB_MEMBER void take_scales(const strip_scales<SOURCE> &shared, int slot) {
        KB_UNROLL
        for (int i = 0; i < GPU_RUN / 2; i++) {
            scales[i].scales = shared.scales[slot][lane_in_quad() * GPU_RUN / 2 + i];
            if constexpr (SOURCE == ROUND_NIBBLES)
                scales[i].shifts = shared.shifts[slot][lane_in_quad() * GPU_RUN / 2 + i];
        }
    }

    /* Vector v is the lane's column 2 * part + (v ^ order_of). */
    KB_MEMBER vector_pair decode(const pair_decoder<SOURCE> &decoder, int part) const {
        vector_pair vectors;
        KB_UNROLL
        for (int i = 0; i < GPU_RUN; i++) {
            const int vector = i % 2, at = i / 2;
            const auto even = codes[2 * at], odd = codes[2 * at + 1];
            uint32_t &pair = vectors.pair(vector, at);
            if constexpr (BYTES) {
                const int byte = 2 * part % 4 + vector;
                pair = decoder(part < 2 ? even.x : even.y, part < 2 ? odd.x : odd.y, byte, byte + 4,
                               scales[at]);
            } else {
                const uint32_t lows = vector ? even >> 4 : even, highs = vector ? odd : odd << 4;
                pair = decoder((lows & 0x0f0f0f0fU) | (highs & 0xf0f0f0f0U), part, scales[at]);
            }
        }
        return vectors;
    }
};

/* Calls visit(vectors, row, i) for the lane's columns i and i + 1 in each tile of the band. */
template <int SOURCE, class Visit>
KB_FN void walk_band(const rounding_params &p, const pair_decoder<SOURCE> &decoder, int band,
                     uint32_t column, Visit visit) {
    __shared__ strip_scales<SOURCE> of_warp[ROUND_COLUMN_WARPS];
    strip_scales<SOURCE> &scales = of_warp[warp_id()];
    const int span_bits = __ffs(ROUNDING_STRIP) - __ffs(span_of(p.weight));
    const int own_span = (quad_id() * LANE_COLUMNS << span_bits) / ROUNDING_STRIP;
    const uint32_t tiles = (uint32_t)p.ld_codes / ROTATION;
    const int end = tiles * (band + 1) / p.bands * ROTATION;
    int slot = 0;
    KB_NO_UNROLL
    for (int row = tiles * band / p.bands * ROTATION; row < end; row += ROTATION) {
        column_tile<SOURCE> tile;
        tile.load_codes(p, row, column);
        if (slot == 0)
            scales.fill(p, row, column, span_bits);
        tile.take_scales(scales, slot + own_span);
        slot = (slot + (1 << span_bits)) % scales.SLOTS;
        KB_UNROLL
        for (int i = 0; i < LANE_COLUMNS; i += 2)
            visit(tile.decode(decoder, i / 2), row, i);
    }
}

template <int SOURCE, bool MEASURES> KB_FN void round_columns(const rounding_params &p) {
    const pair_decoder<SOURCE> decoder(p.weight);
    const rotation<GPU_BF16> rotate;
    wait_for_inputs();
    const int lines = (int)p.lines, strips = (lines + ROUNDING_STRIP - 1) / ROUNDING_STRIP;
    const int item = blockIdx.x * ROUND_COLUMN_WARPS + warp_id();
    const int band = item / strips, first = item % strips * ROUNDING_STRIP;
    if (band >= p.bands)
        return;
    const int own_first = first + quad_id() * LANE_COLUMNS;
    const int order = column_tile<SOURCE>::order_of(p.weight);
    const auto walk = [&](auto visit) {
        walk_band(p, decoder, band, (uint32_t)p.first + first, visit);
    };
    if constexpr (MEASURES) {
        uint32_t largest[LANE_COLUMNS] = {};
        walk([&](const vector_pair &vectors, int, int i) {
            rotate.measure(vectors, largest[i], largest[i + 1]);
        });
        KB_UNROLL
        for (int i = 0; i < LANE_COLUMNS; i++) {
            const uint32_t of_quad = reduce_in_team(REDUCE_MAX, largest[i], 4);
            if (own_first < lines && lane_in_quad() == i % 4)
                p.partials[band * p.lines + own_first + (i ^ order)] = of_quad;
        }
    } else {
        const auto factor = [&](int i) {
            const int line = own_first + 2 * lane_in_quad() + (i ^ order);
            return line < lines ? factor_of_measured_line(&p, line, band == 0) : 0.0F;
        };
        /* Each lane of a quad keeps the factors of one pair of its columns. */
        const float2 factors = make_float2(factor(0), factor(1));
        int8_t *out = p.codes + own_first * p.ld_codes + lane_in_quad() * GPU_RUN;
        walk([&](const vector_pair &vectors, int row, int i) {
            uint4 codes[2];
            rotate.round(vectors,
                         make_float2(__shfl_sync(0xffffffffU, factors.x, i / 2, 4),
                                     __shfl_sync(0xffffffffU, factors.y, i / 2, 4)),
                         codes);
            KB_UNROLL
            for (int j = 0; j < 2; j++)
                if (own_first < lines)
                    *(uint4 *)(out + (uint32_t)(row + (i + j ^ order) * (int)p.ld_codes)) =
                        codes[j];
        });
    }
}

#endif
