/* int8 products without sdot. Two products of -128 overflow 16 bits, so each is widened before it
 * is added to another. */
#include "backends/cpu/arm/arm.h"
#include "backends/cpu/arm/dot.h"
#include "backends/cpu/arm/tile.h"

/* A vector of sums takes two registers here. */
enum { WIDE_TILE_ROWS = TILE_ROWS / 2 };

CPU_INLINE vi add_lower(vi sums, int8x16_t w, int8x16_t x) {
    return vpadalq_s16(sums, vmull_s8(vget_low_s8(w), vget_low_s8(x)));
}

CPU_INLINE vi add_upper(vi sums, int8x16_t w, int8x16_t x) {
    return vpadalq_s16(sums, vmull_high_s8(w, x));
}

CPU_INLINE void multiply_widening(const cpu_tile tile, int vectors) {
    vi lower[2][WIDE_TILE_ROWS] = {{{0}}};
    vi upper[2][WIDE_TILE_ROWS] = {{{0}}};
    for (int64_t word = 0; word < tile.words; word++) {
        UNROLLED_FOR (int64_t row = 0; row < WIDE_TILE_ROWS; row++) {
            const int8x16_t w = (int8x16_t)vld1q_dup_u32(tile.weights + row * PANEL_STRIDE + word);
            UNROLLED_FOR (int v = 0; v < vectors; v++) {
                const int8x16_t x = (int8x16_t)tile_activations(&tile, v, word);
                lower[v][row] = add_lower(lower[v][row], w, x);
                upper[v][row] = add_upper(upper[v][row], w, x);
            }
        }
    }
    UNROLLED_FOR (int v = 0; v < vectors; v++) {
        UNROLLED_FOR (int row = 0; row < WIDE_TILE_ROWS; row++)
            store_tile_sums(&tile, v, row, (vu)vpaddq_s32(lower[v][row], upper[v][row]), false);
    }
}

static void tile_int8(const cpu_tile *tile) {
    if (tile->vectors == 2)
        multiply_widening(*tile, 2);
    else
        multiply_widening(*tile, 1);
}

CPU_INLINE vi add_products(vi sums, int8x16_t w, int8x16_t x) {
    return add_upper(add_lower(sums, w, x), w, x);
}

static void dot_int8(int32_t *sums, int64_t sums_stride, const int8_t *x, int64_t x_stride,
                     int x_rows, const int8_t *w, int64_t count) {
    WITH_DOT_ROWS(x_rows,
                  dot_int8_rows(ROWS, add_products, sums, sums_stride, x, x_stride, w, count));
}

void cpu_fill_neon_int8(cpu_kernels *kernels) {
    kernels->product.tile_int8 = tile_kernel(WORD_I8, tile_int8);
    kernels->product.tile_int8.rows = WIDE_TILE_ROWS;
    kernels->product.tile_int8.word_step = 1;
    kernels->product.dot_int8 =
        (cpu_dot_int8_kernel){.name = CPU_TIER_NAME "-dots", .multiply = dot_int8};
}
