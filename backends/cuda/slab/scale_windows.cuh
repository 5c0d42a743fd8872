/* The scales of a slab in bitsandbytes' formats, with blocks of at least a step. They are few, so a
 * window holds those of several stages, and the multipliers meet the decoders only between windows.
 * That is up to a tenth faster than staged_scales.cuh. One 16-byte entry holds a step's scales for
 * the eight rows that a quad has in four units. */
#ifndef KBIT_CUDA_SLAB_SCALE_WINDOWS_CUH
#define KBIT_CUDA_SLAB_SCALE_WINDOWS_CUH

#include "backends/cuda/slab/block.cuh"

struct scale_window {
    uint4 entries[QUADS][WARP + 1]; /* the odd length keeps quads in different banks */
};
static_assert(2 * sizeof(scale_window) == SLAB_WINDOWS_BYTES);

template <class Shape> struct scale_windows {
    static constexpr int UNITS = Shape::UNITS;
    static constexpr int STEP_SHIFT = 6, STAGE_STEPS = Shape::STAGE_K >> STEP_SHIFT;
    static constexpr int PARTS = (UNITS + 3) / 4; /* entries of a quad in one step */
    static constexpr int STEPS = WARP / PARTS;
    static constexpr int STAGES = STEPS / STAGE_STEPS;
    static constexpr int ROWS = UNITS < 4 ? 2 * UNITS : 8; /* of an entry */
    static constexpr int ARRIVALS = 0;                     /* of decoders at a stage's barrier */

    static KB_MEMBER void meet() {
        named_barrier<MULTIPLIERS + SLAB_DECODERS * WARP>(AT_SCALES);
    }

    struct writer {
        const scale_decoder<Shape::TRAITS> decoder;
        scale_window *windows;
        uint32_t row_steps, first_row, last_row;

        KB_MEMBER explicit writer(const slab &s)
            : decoder(s.part.weight, s.table<Shape>().nested_values),
              windows((scale_window *)(s.shared + s.p.scales_at)), row_steps(s.p.k >> STEP_SHIFT),
              first_row(s.first_row + lane_id() / STEPS * 4 * SLAB_UNIT),
              last_row(s.first_row + s.rows - 1) {}

        /* A warp fills the entries of COUNT quads, STRIDE apart. Past the edges it repeats the last
         * scale, whose product is not stored or meets zeros of x. */
        template <int COUNT, int STRIDE>
        KB_MEMBER void fill(int window, int stage, int quad) const {
            const uint32_t step = min(stage * STAGE_STEPS + lane_id() % STEPS, row_steps - 1);
            const auto block = [&](int i) {
                const uint32_t row = first_row + quad + i / ROWS * STRIDE + i % ROWS * QUADS;
                return (min(row, last_row) * row_steps + step) >>
                       (decoder.weight.block_shift - STEP_SHIFT);
            };
            decoder.template gather<COUNT * ROWS>(block, [&](auto scale) {
                KB_UNROLL
                for (int entry = 0; entry < COUNT; entry++) {
                    uint32_t words[4] = {};
                    KB_UNROLL
                    for (int i = entry * ROWS; i < (entry + 1) * ROWS; i += 2)
                        words[i % ROWS / 2] = narrow_pair(Shape::DTYPE, scale(i), scale(i + 1));
                    if (quad + entry * STRIDE < QUADS)
                        windows[window].entries[quad + entry * STRIDE][lane_id()] =
                            make_uint4(words[0], words[1], words[2], words[3]);
                }
            });
        }
    };

    /* By the multipliers, which would otherwise wait. */
    static KB_MEMBER void decode_first(const slab &s, int warp) {
        writer(s).template fill<1, 0>(0, s.first_stage, warp);
    }

    static KB_MEMBER void decode_rest(const slab &s, int warp) {
        /* With registers to spare, the decoders wait for memory once a window instead of thrice. */
        constexpr int AT_ONCE = Shape::MANY_SUMS || Shape::TRAITS ? 1 : 3;
        const writer scales(s);
        int window = 1;
        KB_NO_UNROLL
        for (int stage = STAGES; stage < s.stages; stage += STAGES, window ^= 1) {
            KB_NO_UNROLL
            for (int quad = warp; quad < QUADS; quad += AT_ONCE * SLAB_DECODERS)
                scales.template fill<AT_ONCE, SLAB_DECODERS>(window, s.first_stage + stage, quad);
            meet();
        }
    }

    /* A multiplier's way through the windows. */
    struct reader {
        uint32_t first, window = 0, address;

        KB_MEMBER reader(const slab &s, int warp)
            : first(kept_in_register(s.buffer_address(0) +
                                     quad_id() * sizeof scale_window::entries[0] +
                                     (warp * Shape::WARP_K >> STEP_SHIFT) * sizeof(uint4))) {}

        KB_MEMBER void begin_stage(int stage) {
            if (stage % STAGES == 0 && stage > 0) {
                meet();
                window ^= sizeof(scale_window);
            }
            address = first + window + stage % STAGES * STAGE_STEPS * sizeof(uint4);
        }

        /* Of this unit, which is even, and the next. */
        KB_MEMBER uint2 load(int unit) const {
            return load_shared<uint2>(address + unit / 4 * STEPS * sizeof(uint4) +
                                      unit / 2 % 2 * sizeof(uint2));
        }

        KB_MEMBER void end_stage(const slab &, int) {}
    };
};

#endif
