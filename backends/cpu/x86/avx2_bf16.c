/* The dot kernel for bf16 activations on AVX2. With the codebook rounded to bf16, a value is two
 * bytes to look up and not four. The arithmetic stays in f32. */
#include "backends/cpu/vector/multiply.h"
#include "backends/cpu/x86/x86.h"

CPU_INLINE void decode_step(vu values[4], const code4_table *table, vu codes, int half) {
    const __m256i nibbles = step_nibbles(codes, half);
    const __m256i low = _mm256_shuffle_epi8(table->planes[0], nibbles);
    const __m256i high = _mm256_shuffle_epi8(table->planes[1], nibbles);
    const vu pairs[2] = {(vu)_mm256_unpacklo_epi8(low, high), (vu)_mm256_unpackhi_epi8(low, high)};
    UNROLLED_FOR (int64_t i = 0; i < 2; i++) {
        values[2 * i] = pairs[i] << 16;
        values[2 * i + 1] = pairs[i] & 0xffff0000U;
    }
}

CPU_INLINE int step_order(int part, int lane) {
    return 2 * (16 * (lane / 4) + 8 * (part / 2 % 2) + 2 * (lane % 4) + part % 2) + part / 4;
}

static void arrange(void *arranged, const float *x) {
    arrange_f32(arranged, x, step_order);
}

static void dot4(const cpu_dot4 *dot) {
    multiply_dot4(
        dot,
        v_table_of_words(v_round_to_bf16(v_load(dot->values, KBIT_F32, 0)),
                         v_round_to_bf16(v_load(dot->values, KBIT_F32, LANES))),
        (dot4_style){.parts = CODES_PER_LANE, .decode = decode_step, .product = product_of_f32});
}

void cpu_fill_avx2_bf16(cpu_kernels *kernels) {
    kernels->product.dot4_bf16.arrange = arrange;
    kernels->product.dot4_bf16.multiply = dot4;
}
