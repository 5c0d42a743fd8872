/* The scales of a slab, decoded a window of K at a time into the order in which lanes want
 * them: one 16-byte entry holds a step's scales for the eight rows that a quad has in four units.
 */
#ifndef KBIT_CUDA_SLAB_SCALES_CUH
#define KBIT_CUDA_SLAB_SCALES_CUH

#include "backends/cuda/weights/pair_table.cuh"

#include "backends/cuda/slab/params.h"

constexpr int QUADS = WARP / 4;
constexpr int STAGE_STEPS = SLAB_STAGE_K / SLAB_STEP_K;

struct scale_window {
    uint4 entries[QUADS][WARP + 1]; /* the odd length keeps quads in different banks */
};

template <int DTYPE, int UNITS> struct slab_scales {
    static constexpr int STEP_SHIFT = 6;
    static constexpr int PARTS = (UNITS + 3) / 4; /* entries of a quad in one step */
    static constexpr int STEPS = WARP / PARTS;
    static constexpr int STAGES = STEPS / STAGE_STEPS;
    static constexpr int ROWS = UNITS < 4 ? 2 * UNITS : 8; /* of an entry */

    const weight_params &weight;
    uint32_t row_steps, first_row, last_row;
    float offset;

    KB_MEMBER slab_scales(const matmul_params &p, int first, int rows)
        : weight(p.weight), row_steps((uint32_t)p.depth >> STEP_SHIFT),
          first_row(first + lane_id() / STEPS * 4 * SLAB_UNIT), last_row(first + rows - 1),
          offset(weight_offset(&p.weight)) {}

    /* A warp fills the entries of COUNT quads, STRIDE apart. Past the edges it repeats the last
     * scale, whose product is not stored or meets zeros of x. */
    template <int COUNT, int STRIDE>
    KB_MEMBER void fill(const pair_table &table, scale_window &window, int stage, int quad) const {
        const uint32_t step = min(stage * STAGE_STEPS + lane_id() % STEPS, row_steps - 1);
        const auto block = [&](int i) {
            const uint32_t row = first_row + quad + i / ROWS * STRIDE + i % ROWS * QUADS;
            return (min(row, last_row) * row_steps + step) >> (weight.block_shift - STEP_SHIFT);
        };
        const auto store = [&](auto scale) {
            KB_UNROLL
            for (int entry = 0; entry < COUNT; entry++) {
                uint32_t words[4] = {};
                KB_UNROLL
                for (int i = entry * ROWS; i < (entry + 1) * ROWS; i += 2)
                    words[i % ROWS / 2] = narrow_pair(DTYPE, scale(i), scale(i + 1));
                if (quad + entry * STRIDE < QUADS)
                    window.entries[quad + entry * STRIDE][lane_id()] =
                        make_uint4(words[0], words[1], words[2], words[3]);
            }
        };
        /* The loads that miss the nearest cache all start together. */
        if (weight.absmax) {
            float scales[COUNT * ROWS];
            KB_UNROLL
            for (int i = 0; i < COUNT * ROWS; i++)
                scales[i] = weight.absmax[block(i)];
            store([&](int i) { return scales[i]; });
        } else {
            uint32_t codes[COUNT * ROWS];
            KB_UNROLL
            for (int i = 0; i < COUNT * ROWS; i++)
                codes[i] = weight.scale_codes[block(i)];
            store([&](int i) {
                return nested_scale(table.nested_values[codes[i]],
                                    weight.nested_absmax[block(i) >> NESTED_BLOCK_SHIFT], offset);
            });
        }
    }
};

#endif
