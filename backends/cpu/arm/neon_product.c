/* Products in f32 arithmetic, and the transposition that feeds the tiles. */
#include "backends/cpu/arm/arm.h"
#include "backends/cpu/arm/dot.h"
#include "backends/cpu/arm/tile.h"
#include "backends/cpu/kernels/portable.h"

CPU_INLINE void transpose_square(uint32_t *dst, int64_t dst_stride, const uint32_t *src,
                                 int64_t src_stride) {
    uint32x4x2_t pairs[2];
    UNROLLED_FOR (int64_t i = 0; i < 2; i++)
        pairs[i] =
            vzipq_u32(vld1q_u32(src + i * src_stride), vld1q_u32(src + (i + 2) * src_stride));
    UNROLLED_FOR (int64_t i = 0; i < 2; i++) {
        vst1q_u32(dst + 2 * i * dst_stride, vzip1q_u32(pairs[0].val[i], pairs[1].val[i]));
        vst1q_u32(dst + (2 * i + 1) * dst_stride, vzip2q_u32(pairs[0].val[i], pairs[1].val[i]));
    }
}

static void transpose(void *dst, int64_t dst_stride, const void *src, int64_t src_stride,
                      int64_t rows, int64_t columns) {
    uint32_t *to = dst;
    const uint32_t *from = src;
    const int64_t down = rows - rows % LANES;
    const int64_t across = columns - columns % LANES;
    for (int64_t row = 0; row < down; row += LANES)
        for (int64_t column = 0; column < across; column += LANES)
            transpose_square(to + column * dst_stride + row, dst_stride,
                             from + row * src_stride + column, src_stride);
    if (across < columns)
        portable_transpose(to + across * dst_stride, dst_stride, from + across, src_stride, down,
                           columns - across);
    if (down < rows)
        portable_transpose(to + down, dst_stride, from + down * src_stride, src_stride, rows - down,
                           columns);
}

CPU_INLINE vf product_by_lane(vf sums, vu x, vu weights, int64_t lane) {
    return BY_LANE(vfmaq_laneq_f32, sums, (vf)x, (vf)weights, lane);
}

static void tile_f32(const cpu_tile *tile) {
    multiply_tile(tile, (lane_product){.real = product_by_lane});
}

CPU_INLINE vf first_product(vf weights, vf x) {
    return weights * x;
}

CPU_INLINE vf add_product(vf sums, vf weights, vf x) {
    return vfmaq_f32(sums, weights, x);
}

static void arrange_for_f32(void *arranged, const float *x) {
    vf *parts = arranged;
    UNROLLED_FOR (int64_t i = 0; i < HALF_PARTS; i++) {
        const float32x4x2_t places = vld2q_f32(x + 2 * i * LANES);
        parts[i] = places.val[0];
        parts[HALF_PARTS + i] = places.val[1];
    }
}

static void dot4_f32(const cpu_dot4 *dot) {
    multiply_dot4(dot, v_table(dot->values),
                  (dot4_style){HALF_PARTS, look_up_floats, first_product, add_product});
}

/* With the codebook rounded to bf16, a value is two bytes to look up and not four. The order is
 * that of look_up_floats. */
CPU_INLINE void look_up_bf16(vf values[HALF_PARTS], const code4_table *table, uint8x16_t codes) {
    uint16x8_t halves[2];
    look_up_halves(halves, table->upper, codes);
    /* Every vector pipe interleaves, but only half of them shift. */
    UNROLLED_FOR (int64_t i = 0; i < 2; i++) {
        values[2 * i] = (vf)vzip1q_u16(vdupq_n_u16(0), halves[i]);
        values[2 * i + 1] = (vf)vzip2q_u16(vdupq_n_u16(0), halves[i]);
    }
}

static void dot4_bf16(const cpu_dot4 *dot) {
    multiply_dot4(dot, bf16_table(dot->values),
                  (dot4_style){HALF_PARTS, look_up_bf16, first_product, add_product});
}

void cpu_fill_neon_product(cpu_kernels *kernels) {
    kernels->values.transpose = transpose;
    kernels->product.tile_f32 = tile_kernel(WORD_F32, tile_f32);
    kernels->product.tile_bf16 = kernels->product.tile_f32;
    kernels->product.dot4_f32 = dot4_kernel(KBIT_F32, arrange_for_f32, dot4_f32);
    kernels->product.dot4_f16 = kernels->product.dot4_f32;
    kernels->product.dot4_bf16 = dot4_kernel(KBIT_F32, arrange_for_f32, dot4_bf16);
}
