/* The loop of the tile kernels. NEON multiplies a vector by one lane of another, so four words of
 * a row of weights are loaded at a time, and none is broadcast. */
#ifndef KBIT_CPU_ARM_TILE_H
#define KBIT_CPU_ARM_TILE_H

#include "backends/cpu/arm/neon.h"

/* Two vectors then make 16 sums: enough for four multipliers with a latency of four cycles. */
enum { TILE_ROWS = 8 };

/* An intrinsic takes its lane as a literal. */
#define BY_LANE(intrinsic, sums, x, weights, lane)                                                 \
    ((lane) == 0   ? intrinsic(sums, x, weights, 0)                                                \
     : (lane) == 1 ? intrinsic(sums, x, weights, 1)                                                \
     : (lane) == 2 ? intrinsic(sums, x, weights, 2)                                                \
                   : intrinsic(sums, x, weights, 3))

/* sums + the dot product of each word of x with one word of the weights. One of the two is NULL:
 * gcc copies sums that are cast within the loop. */
typedef struct {
    vf (*real)(vf sums, vu x, vu weights, int64_t lane);
    vi (*whole)(vi sums, vu x, vu weights, int64_t lane);
} lane_product;

CPU_INLINE vu tile_activations(const cpu_tile *tile, int64_t vector, int64_t word) {
    return vld1q_u32(tile->activations + (vector * PANEL_WORDS + word) * LANES);
}

CPU_INLINE void store_tile_sums(const cpu_tile *tile, int64_t vector, int64_t row, vu sums,
                                bool real) {
    uint32_t *out = (uint32_t *)tile->sums + vector * tile->sums_stride + row * LANES;
    const vu before = vld1q_u32(out) & (tile->accumulate ? UINT32_MAX : 0);
    vst1q_u32(out, real ? (vu)((vf)before + (vf)sums) : before + sums);
}

/* Left to itself, gcc loads each lane apart, and runs out of registers. */
CPU_INLINE vu load_whole(const uint32_t *words) {
    vu vector = vld1q_u32(words);
    __asm__("" : "+w"(vector));
    return vector;
}

CPU_INLINE void multiply_by_lanes(const cpu_tile tile, int vectors, lane_product product) {
    struct {
        vf real;
        vi whole;
    } sums[2][TILE_ROWS] = {0};
    for (int64_t word = 0; word < tile.words; word += LANES) {
        vu weights[TILE_ROWS];
        UNROLLED_FOR (int64_t row = 0; row < TILE_ROWS; row++)
            weights[row] = load_whole(tile.weights + row * PANEL_STRIDE + word);
        UNROLLED_FOR (int64_t lane = 0; lane < LANES; lane++) {
            UNROLLED_FOR (int v = 0; v < vectors; v++) {
                const vu x = tile_activations(&tile, v, word + lane);
                UNROLLED_FOR (int row = 0; row < TILE_ROWS; row++) {
                    if (product.real)
                        sums[v][row].real = product.real(sums[v][row].real, x, weights[row], lane);
                    else
                        sums[v][row].whole =
                            product.whole(sums[v][row].whole, x, weights[row], lane);
                }
            }
        }
    }
    UNROLLED_FOR (int v = 0; v < vectors; v++) {
        UNROLLED_FOR (int row = 0; row < TILE_ROWS; row++)
            store_tile_sums(&tile, v, row,
                            product.real ? (vu)sums[v][row].real : (vu)sums[v][row].whole,
                            product.real);
    }
}

CPU_INLINE void multiply_tile(const cpu_tile *tile, lane_product product) {
    if (tile->vectors == 2)
        multiply_by_lanes(*tile, 2, product);
    else
        multiply_by_lanes(*tile, 1, product);
}

CPU_INLINE cpu_tile_kernel tile_kernel(cpu_word word, void (*multiply)(const cpu_tile *)) {
    return (cpu_tile_kernel){.name = CPU_TIER_NAME "-tiles",
                             .word = word,
                             .rows = TILE_ROWS,
                             .lanes = LANES,
                             .word_step = LANES,
                             .multiply = multiply};
}

#endif
