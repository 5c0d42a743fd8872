/* The dot kernel for int8 activations on AVX2. They keep seven bits, so that vpmaddubsw cannot
 * saturate, and four products still fit in 16 bits once the excess is off. */
#include "backends/cpu/x86/rounded.h"
#include "backends/cpu/x86/x86.h"

enum { LIMIT = 63 };

CPU_INLINE __m256i sums_of_four(const vu weights[2], const vu x[2]) {
    return _mm256_add_epi16(_mm256_maddubs_epi16((__m256i)weights[0], (__m256i)x[0]),
                            _mm256_maddubs_epi16((__m256i)weights[1], (__m256i)x[1]));
}

static void arrange(void *arranged, const float *x) {
    rounded_step step = round_step(x, LIMIT);
    step.excess =
        (vu)sums_of_four((vu[]){v_splat(BYTE_OFFSETS), v_splat(BYTE_OFFSETS)}, step.bytes);
    *(rounded_step *)arranged = step;
}

CPU_INLINE vu product(const vu weights[2], const rounded_step *x) {
    return v_dot_pairs((vu)_mm256_sub_epi16(sums_of_four(weights, x->bytes), (__m256i)x->excess),
                       v_splat(0x00010001U));
}

CPU_INLINE void step(int x_rows, vf sums[DOT_ROWS], const whole_step *weights, vf scales,
                     const vu *x) {
    rounded_dot_step(product, x_rows, sums, weights, scales, x);
}

static void multiply(const cpu_dot4 *dot) {
    multiply_rounded_dots(dot, step);
}

void cpu_fill_avx2_rounded(cpu_kernels *kernels) {
    kernels->product.rounded.dots =
        rounded_dot_kernel("avx2-int8-dots", MAX_LANES, arrange, multiply);
}
