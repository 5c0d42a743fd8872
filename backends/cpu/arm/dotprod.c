/* int8 products with sdot, which adds four products of signed bytes to each word. */
#include "backends/cpu/arm/arm.h"
#include "backends/cpu/arm/dot.h"
#include "backends/cpu/arm/tile.h"

CPU_INLINE vi product_by_lane(vi sums, vu x, vu weights, int64_t lane) {
    return BY_LANE(vdotq_laneq_s32, sums, (int8x16_t)x, (int8x16_t)weights, lane);
}

static void tile_int8(const cpu_tile *tile) {
    multiply_tile(tile, (lane_product){.whole = product_by_lane});
}

CPU_INLINE vi add_products(vi sums, int8x16_t w, int8x16_t x) {
    return vdotq_s32(sums, w, x);
}

static void dot_int8(int32_t *sums, int64_t sums_stride, const int8_t *x, int64_t x_stride,
                     int x_rows, const int8_t *w, int64_t count) {
    WITH_DOT_ROWS(x_rows,
                  dot_int8_rows(ROWS, add_products, sums, sums_stride, x, x_stride, w, count));
}

void cpu_fill_dotprod(cpu_kernels *kernels) {
    kernels->product.tile_int8 = tile_kernel(WORD_I8, tile_int8);
    kernels->product.dot_int8 =
        (cpu_dot_int8_kernel){.name = CPU_TIER_NAME "-dots", .multiply = dot_int8};
}
