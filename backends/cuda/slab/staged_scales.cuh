/* The scales of a slab, in any format. The decoder warps take the stages in turn, so each has three
 * stages' time for one. It writes 16-bit scales into its own buffer, and the stage's barrier tells
 * the multipliers that they are there. The multipliers decode the first three stages themselves,
 * all at once.
 *
 * A lane of a decoder takes one run, which spans a quarter of the stage, in each of the rows that
 * its quad has in the multipliers. An entry has the scales of one span for a quad's four rows in
 * two units, and then what their zero points add. */
#ifndef KBIT_CUDA_SLAB_STAGED_SCALES_CUH
#define KBIT_CUDA_SLAB_STAGED_SCALES_CUH

#include "backends/cuda/slab/block.cuh"

constexpr int BUFFER_USERS = MULTIPLIERS + WARP;

template <class Shape> using scale_entry = std::conditional_t<Shape::HAS_ZEROS, uint4, uint2>;

template <class Shape> KB_FN uint32_t entry_offset(int unit, int quarter, int span) {
    return span * Shape::SPAN_BYTES +
           (unit / 2 * WARP + quarter * QUADS + quad_id()) * Shape::ENTRY_BYTES;
}

template <class Shape> KB_FN uint32_t own_unit(const slab &s, int stage) {
    constexpr int QUARTER_K = Shape::STAGE_K / 4;
    const uint32_t column = (s.first_stage + stage) * Shape::STAGE_K + lane_in_quad() * QUARTER_K;
    return unit_at(s.part.scales, min(column, s.p.k - QUARTER_K));
}

/* integer_operands puts a code into the lowest bits of this number. */
template <int DTYPE> constexpr float INTEGER_BASE = DTYPE == GPU_F16 ? 1024.0F : 128.0F;

template <class Shape> KB_FN uint32_t take_shifts(uint32_t *zero_points) {
    using decoder = run_decoder<Shape::DTYPE, Shape::TRAITS>;
    constexpr float BASE = INTEGER_BASE<Shape::DTYPE>;
    return narrow_pair(Shape::DTYPE, decoder::take_shift(zero_points[0], BASE),
                       decoder::take_shift(zero_points[1], BASE));
}

template <class Shape> struct scale_writer {
    static constexpr int ROWS = 2 * Shape::UNITS, DTYPE = Shape::DTYPE;
    static constexpr int AT_ONCE = Shape::MANY_SUMS ? 4 : 8; /* rows, as the registers allow */

    const slab &s;
    const run_decoder<DTYPE, Shape::TRAITS> decoder;
    stored_runs<ROWS> runs;
    uint32_t unit;

    KB_MEMBER explicit scale_writer(const slab &own)
        : s(own), decoder(own.part.weight, own.part.scales, own.table<Shape>().nested_values) {}

    /* Gives row i of this lane, from that one on. Past the edges it repeats the last scale, whose
     * product is not stored or meets zeros of x. The shuffle keeps the assembler from working out
     * every row once, and spilling them. */
    KB_MEMBER auto rows_from(int from) const {
        const int first = kept_in_register(s.first_row + quad_id()),
                  last = s.first_row + s.rows - 1;
        return [first, last, from, at = unit](int i) {
            return run_place{min(first + (from + i) * QUADS, last), at};
        };
    }

    KB_MEMBER void fetch(int stage) {
        unit = own_unit<Shape>(s, stage);
        decoder.fetch(rows_from(0), runs);
        /* With small blocks, few stages share a sector. */
        if (!s.part.scales.run_shift)
            return;
        const uint32_t later = unit_at(
            s.part.scales, min((s.first_stage + stage + s.p.decoders) * Shape::STAGE_K, s.p.k - 1));
        const int first = kept_in_register(lane_id());
        KB_UNROLL
        for (int row = 0; row < Shape::UNITS * SLAB_UNIT; row += WARP)
            decoder.prefetch_run({s.first_row + min(first + row, s.rows - 1), later});
    }

    template <int FIRST = 0> KB_MEMBER void write(int buffer) {
        constexpr int COUNT = ROWS - FIRST < AT_ONCE ? ROWS - FIRST : AT_ONCE;
        run_factors<COUNT> second;
        decoder.fetch(rows_from(FIRST), second);
        if (FIRST == 0)
            named_barrier<BUFFER_USERS>(AT_SCALES + buffer);
        decoder.with_format(second, [&](auto take) {
            KB_NO_UNROLL
            for (int span = 0; span < 1 << s.part.scales.run_shift; span++) {
                KB_UNROLL
                for (int first = 0; first < COUNT; first += 4) {
                    uint32_t words[4] = {};
                    KB_UNROLL
                    for (int i = first; i < min(first + 4, COUNT); i += 2) {
                        uint32_t *scales = runs.scales + FIRST + i,
                                 *zeros = runs.zero_points + FIRST + i;
                        words[i % 4 / 2] =
                            narrow_pair(DTYPE, take(scales[0], i), take(scales[1], i + 1));
                        if (Shape::HAS_ZEROS)
                            words[2 + i % 4 / 2] = take_shifts<Shape>(zeros);
                    }
                    const uint32_t at =
                        s.buffer_address(buffer) +
                        entry_offset<Shape>((FIRST + first) / 2, lane_in_quad(), span);
                    if constexpr (Shape::HAS_ZEROS)
                        store_shared(at, make_uint4(words[0], words[1], words[2], words[3]));
                    else
                        store_shared(at, make_uint2(words[0], words[1]));
                }
            }
        });
        if constexpr (FIRST + COUNT < ROWS)
            write<FIRST + COUNT>(buffer);
    }
};

/* A multiplier warp takes one unit. */
template <class Shape> KB_FN void decode_first_stages(const slab &s, int unit) {
    const run_decoder<Shape::DTYPE, Shape::TRAITS> decoder(s.part.weight, s.part.scales,
                                                           s.table<Shape>().nested_values);
    constexpr int RUNS = 2 * SLAB_DECODERS;
    const auto place = [&](int i) {
        return run_place{s.first_row +
                             min(unit * SLAB_UNIT + i % 2 * QUADS + quad_id(), s.rows - 1),
                         own_unit<Shape>(s, i / 2)};
    };
    stored_runs<RUNS> runs;
    run_factors<RUNS> second;
    decoder.fetch(place, runs);
    decoder.fetch(place, second);
    decoder.with_format(second, [&](auto take) {
        KB_NO_UNROLL
        for (int span = 0; span < 1 << s.part.scales.run_shift; span++) {
            KB_UNROLL
            for (int i = 0; i < RUNS; i += 2) {
                const uint32_t at = s.buffer_address(i / 2) +
                                    entry_offset<Shape>(unit, lane_in_quad(), span) + unit % 2 * 4;
                store_shared(at, narrow_pair(Shape::DTYPE, take(runs.scales[i], i),
                                             take(runs.scales[i + 1], i + 1)));
                if (Shape::HAS_ZEROS)
                    store_shared(at + 8, take_shifts<Shape>(runs.zero_points + i));
            }
        }
    });
}

template <class Shape> KB_FN void decode_later_stages(const slab &s, int warp) {
    const slab_params &p = s.p;
    if (warp >= p.decoders)
        return;
    barrier_arrive(&s.controls.full[warp]);
    scale_writer<Shape> writer(s);
    uint32_t slot = warp;
    KB_NO_UNROLL
    for (int stage = warp + p.decoders; stage < s.stages; stage += p.decoders) {
        writer.fetch(stage);
        writer.write(warp);
        slot += p.decoders;
        slot -= slot >= p.slots ? p.slots : 0;
        barrier_arrive(&s.controls.full[slot]);
    }
}

/* A multiplier's way through the buffers. */
template <class Shape> struct scale_reader {
    using entry = scale_entry<Shape>;
    uint32_t first, address;
    int buffer = 0;

    KB_MEMBER scale_reader(const slab &s, int warp) {
        /* Two warps share a quarter. */
        const int span = (warp % 2 * 4 + lane_in_quad()) << s.part.scales.run_shift >> 3;
        first = address =
            kept_in_register(s.buffer_address(0) + entry_offset<Shape>(0, warp / 2, span));
    }

    KB_MEMBER void begin_stage(int) {}

    /* Of this unit, which is even, and the next. */
    KB_MEMBER entry load(int unit) const {
        return load_shared<entry>(address + unit / 2 * WARP * Shape::ENTRY_BYTES);
    }

    KB_MEMBER void end_stage(const slab &s, int stage) {
        if (stage + s.p.decoders < s.stages)
            named_barrier_arrive<BUFFER_USERS>(AT_SCALES + buffer);
        buffer = buffer + 1 == s.p.decoders ? 0 : buffer + 1;
        address = first + buffer * s.p.buffer_bytes;
    }
};

template <class Shape> struct staged_scales {
    static constexpr int ARRIVALS = WARP; /* of decoders at a stage's barrier */
    using reader = scale_reader<Shape>;

    static KB_MEMBER void decode_first(const slab &s, int warp) {
        if (warp < Shape::UNITS)
            decode_first_stages<Shape>(s, warp);
    }

    static KB_MEMBER void decode_rest(const slab &s, int warp) {
        decode_later_stages<Shape>(s, warp);
    }
};

#endif
