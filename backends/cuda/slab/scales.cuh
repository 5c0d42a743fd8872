/* The scales of a slab, decoded a window of K at a time into the order in which lanes want
 * them: one 16-byte entry holds a step's scales for the eight rows that a quad has in four units.
 */
#ifndef KBIT_CUDA_SLAB_SCALES_CUH
#define KBIT_CUDA_SLAB_SCALES_CUH

#include "backends/cuda/weights/scale_decoder.cuh"

#include "backends/cuda/slab/params.h"

constexpr int QUADS = WARP / 4;
constexpr int STAGE_STEPS = SLAB_STAGE_K / SLAB_STEP_K;

struct scale_window {
    uint4 entries[QUADS][WARP + 1]; /* the odd length keeps quads in different banks */
};

template <int DTYPE, int UNITS, uint32_t TRAITS = SLAB_TRAITS> struct slab_scales {
    static constexpr int STEP_SHIFT = 6;
    static constexpr int PARTS = (UNITS + 3) / 4; /* entries of a quad in one step */
    static constexpr int STEPS = WARP / PARTS;
    static constexpr int STAGES = STEPS / STAGE_STEPS;
    static constexpr int ROWS = UNITS < 4 ? 2 * UNITS : 8; /* of an entry */

    const scale_decoder<TRAITS> decoder;
    uint32_t row_steps, first_row, last_row;

    KB_MEMBER slab_scales(const matmul_params &p, const pair_table &table, int first, int rows)
        : decoder(p.weight, table), row_steps((uint32_t)p.k >> STEP_SHIFT),
          first_row(first + lane_id() / STEPS * 4 * SLAB_UNIT), last_row(first + rows - 1) {}

    /* A warp fills the entries of COUNT quads, STRIDE apart. Past the edges it repeats the last
     * scale, whose product is not stored or meets zeros of x. */
    template <int COUNT, int STRIDE>
    KB_MEMBER void fill(scale_window &window, int stage, int quad) const {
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
                    words[i % ROWS / 2] = narrow_pair(DTYPE, scale(i), scale(i + 1));
                if (quad + entry * STRIDE < QUADS)
                    window.entries[quad + entry * STRIDE][lane_id()] =
                        make_uint4(words[0], words[1], words[2], words[3]);
            }
        });
    }
};

#endif
