/* bf16 products with bfdot, which adds two products to each f32 sum. It rounds to odd, and takes
 * subnormals as zero. */
#include "backends/cpu/arm/arm.h"
#include "backends/cpu/arm/dot.h"
#include "backends/cpu/arm/tile.h"
#include "backends/cpu/vector/decode4.h"

enum { PAIR_PARTS = HALF_PARTS / 2 };

CPU_INLINE uint16x8_t round_pair(vf first, vf second) {
    return vreinterpretq_u16_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second));
}

CPU_INLINE void decode_group(void *dst, kbit_dtype dtype, const code4_table *table,
                             const uint8_t *codes, code_group group) {
    (void)dtype;
    vf values[GROUP_VECTORS];
    if (has_byte_codes(group.kind)) {
        decode_byte_group(values, codes, group);
        UNROLLED_FOR (int64_t i = 0; i < GROUP_VECTORS; i += 2)
            vst1q_u16((uint16_t *)dst + i * LANES, round_pair(values[i], values[i + 1]));
        return;
    }
    half_planes tables[2];
    UNROLLED_FOR (int64_t half = 0; half < 2; half++) {
        UNROLLED_FOR (int64_t i = 0; i < CODES4 / LANES; i++)
            values[i] = v_weights(table->values[i], group, half);
        tables[half] =
            planes_of_halves(round_pair(values[0], values[1]), round_pair(values[2], values[3]));
    }
    decode_group_to_halves(dst, tables, codes, group.kind);
}

static void decode4_for_tiles(void *dst, int64_t dst_stride, const cpu_weight4 *weight,
                              const cpu_region *region) {
    decode_region(decode_group, dst, KBIT_BF16, dst_stride, weight, region);
}

CPU_INLINE vf product_by_lane(vf sums, vu x, vu weights, int64_t lane) {
    return BY_LANE(vbfdotq_laneq_f32, sums, vreinterpretq_bf16_u32(x),
                   vreinterpretq_bf16_u32(weights), lane);
}

static void tile_bf16(const cpu_tile *tile) {
    multiply_tile(tile, (lane_product){.real = product_by_lane});
}

CPU_INLINE void look_up_pairs(vf values[HALF_PARTS], const code4_table *table, uint8x16_t codes) {
    uint16x8_t halves[PAIR_PARTS];
    look_up_halves(halves, table->upper, codes);
    UNROLLED_FOR (int i = 0; i < PAIR_PARTS; i++)
        values[i] = (vf)halves[i];
}

CPU_INLINE vf add_product(vf sums, vf weights, vf x) {
    return vbfdotq_f32(sums, vreinterpretq_bf16_f32(weights), vreinterpretq_bf16_f32(x));
}

CPU_INLINE vf first_product(vf weights, vf x) {
    return add_product((vf){0}, weights, x);
}

static void arrange(void *arranged, const float *x) {
    uint16x8_t *parts = arranged;
    UNROLLED_FOR (int64_t i = 0; i < PAIR_PARTS; i++) {
        const float32x4x2_t first = vld2q_f32(x + 4 * i * LANES);
        const float32x4x2_t second = vld2q_f32(x + (4 * i + 2) * LANES);
        parts[i] = round_pair(first.val[0], second.val[0]);
        parts[PAIR_PARTS + i] = round_pair(first.val[1], second.val[1]);
    }
}

static void dot4(const cpu_dot4 *dot) {
    multiply_dot4(dot, bf16_table(dot->values),
                  (dot4_style){PAIR_PARTS, look_up_pairs, first_product, add_product});
}

void cpu_fill_bfdot(cpu_kernels *kernels) {
    kernels->codec.decode4_for_tiles = decode4_for_tiles;
    kernels->product.tile_bf16 = tile_kernel(WORD_BF16, tile_bf16);
    kernels->product.dot4_bf16 = dot4_kernel(KBIT_BF16, arrange, dot4);
}
