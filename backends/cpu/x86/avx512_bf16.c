/* bf16 products with vdpbf16ps. One vpermw looks up 32 codes in a table of bf16 values, which is
 * held twice because the instruction reads five bits of each index. */
#include "backends/cpu/vector/decode4.h"
#include "backends/cpu/vector/multiply.h"
#include "backends/cpu/x86/x86.h"

enum {
    STEP_PARTS = CODES_PER_LANE / 2,
    BF16_DOTS_MAX_ROWS = 8,
    BF16_STRIPS_MAX_ROWS = 32,
    A_AND_B_OR_C = 0xea
};

CPU_INLINE vu bf16_table(vf values) {
    return (vu)_mm512_cvtne2ps_pbh(values, values);
}

/* With GROUP_IN_HALVES, each half of the table serves that half of the group. */
CPU_INLINE void store_group(void *dst, vu table, const uint8_t *codes, group_kind kind) {
    /* Both halves of word i get byte i, and one of them then keeps the high nibble. */
    const vu lanes = v_lane_numbers();
    const __m512i bytes =
        _mm512_shuffle_epi8(broadcast_group(codes), (__m512i)(lanes * 0x01010101U));
    __m512i indices =
        _mm512_srlv_epi16(bytes, (__m512i)v_splat(kind == GROUP_HIGH_FIRST ? 4 : 4 << 16));
    if (kind == GROUP_IN_HALVES)
        indices =
            _mm512_ternarylogic_epi32(indices, (__m512i)v_splat(0x000f000fU),
                                      (__m512i)(lanes / (LANES / 2) * 0x00100010U), A_AND_B_OR_C);
    v_store_words(dst, (vu)_mm512_permutexvar_epi16(indices, (__m512i)table));
}

CPU_INLINE void decode_group(void *dst, kbit_dtype dtype, const code4_table *table,
                             const uint8_t *codes, code_group group) {
    (void)dtype;
    if (has_byte_codes(group.kind)) {
        vf values[GROUP_VECTORS];
        decode_byte_group(values, codes, group);
        v_store_words(dst, (vu)_mm512_cvtne2ps_pbh(values[1], values[0]));
        return;
    }
    store_group(dst,
                (vu)_mm512_cvtne2ps_pbh(v_weights(table->values, group, 1),
                                        v_weights(table->values, group, 0)),
                codes, group.kind);
}

/* The usual case, nested scales in blocks of two groups, where one multiply-add both decodes the
 * scale and applies it to the table. */
static void decode_nested_pairs(uint16_t *dst, int64_t dst_stride, const cpu_weight4 *stored,
                                cpu_region region) {
    const cpu_weight4 weight = *stored;
    const vf values = v_table(stored->values).values;
    for (int64_t row = 0; row < region.rows; row++) {
        const int64_t first = region.first + row * region.stride;
        const int64_t upcoming = region.first + region.ahead + row * region.ahead_stride;
        const uint8_t *codes = weight.codes + (first >> 1);
        vu *out = (vu *)(dst + row * dst_stride);
        prefetch_at(weight.scale_codes, upcoming / GROUP_PAIR);
        uint64_t block = (uint64_t)first / GROUP_PAIR;
        for (const uint64_t last = block + (uint64_t)region.columns / GROUP_PAIR; block < last;) {
            const uint64_t nested = block / KBIT_NESTED_BLOCK;
            const uint64_t end = min64((int64_t)(nested + 1) * KBIT_NESTED_BLOCK, (int64_t)last);
            const vf factors = values * nested_term(weight.factors, (int64_t)block);
            const vf offsets = values * nested_term(weight.offsets, (int64_t)block);
            for (; block < end; block++, codes += GROUP_PAIR / 2, out += 2) {
                const vf code =
                    (vf)v_splat(f32_bits(weight.scale_values[weight.scale_codes[block]]));
                const vu table = bf16_table(v_fma(code, factors, offsets));
                prefetch_at(codes, (upcoming - first) >> 1);
                store_group(out, table, codes, GROUP_HIGH_FIRST);
                store_group(out + 1, table, codes + CODE_GROUP / 2, GROUP_HIGH_FIRST);
            }
        }
    }
}

static void decode4_for_tiles(void *dst, int64_t dst_stride, const cpu_weight4 *weight,
                              const cpu_region *region) {
    if (weight4_fits(weight, TRAIT_NESTED_OFFSETS) && !weight->scales &&
        1 << weight->block_shift == GROUP_PAIR && is_in_pairs(weight, region))
        decode_nested_pairs(dst, dst_stride, weight, *region);
    else
        decode_region(decode_group, dst, KBIT_BF16, dst_stride, weight, region);
}

CPU_INLINE vf product_of_bf16(vf sums, vu weights, vu x) {
    return _mm512_dpbf16_ps(sums, (__m512bh)x, (__m512bh)weights);
}

static void multiply(const cpu_tile *tile) {
    multiply_tile(tile, product_of_bf16, NULL);
}

/* Word i of part p holds the nibbles numbered p of the 16-bit halves of word i of the codes. */
static void arrange(void *arranged, const float *x) {
    vu wide[CODES_PER_LANE];
    arrange_f32((float *)wide, x, v_pair_order);
    for (int part = 0; part < STEP_PARTS; part++)
        v_store_words((vu *)arranged + part, wide[part] >> 16 | wide[part + STEP_PARTS]);
}

static void dot4(const cpu_dot4 *dot) {
    const code4_table table = {(vf)bf16_table(v_table(dot->values).values)};
    multiply_dot4(
        dot, table,
        (dot4_style){.parts = STEP_PARTS, .decode = v_decode_pairs, .product = product_of_bf16});
}

void cpu_fill_avx512_bf16(cpu_kernels *kernels) {
    kernels->codec.decode4_for_tiles = decode4_for_tiles;
    kernels->product.tile_bf16 = tile_kernel("avx512bf16-tiles", WORD_BF16, multiply);
    kernels->product.strip.max_bf16_rows = BF16_STRIPS_MAX_ROWS;
    kernels->product.dot4_bf16 =
        dot4_kernel("avx512bf16-dots", BF16_DOTS_MAX_ROWS, STEP_PARTS, arrange, dot4);
}
