/* The dot kernels for 8-bit codes on AVX2, where moving bytes between the halves of a vector costs
 * more than reading them. So a group is decoded in place, and out of order. */
#include "backends/cpu/vector/byte_dots.h"
#include "backends/cpu/x86/x86.h"

#define TOP_BYTE_UNIT 0x1p-24F

/* Each byte of a word in turn moves to its top. */
CPU_INLINE void load_int8(vf values[GROUP_VECTORS], group_kind kind, const uint8_t *codes) {
    (void)kind;
    const vu bytes = v_load_words(codes) ^ 0x80808080U;
    UNROLLED_FOR (uint32_t i = 0; i < GROUP_VECTORS; i++) {
        const vu picks = (v_lane_numbers() % 4 * 4 + i) << 24 | 0x808080U;
        values[i] =
            v_real(i == 0 ? bytes << 24 : (vu)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)picks));
    }
}

static void arrange_for_int8(void *arranged, const float *x) {
    for (int64_t i = 0; i < CODE_GROUP; i++)
        ((float *)arranged)[i % GROUP_VECTORS * LANES + i / GROUP_VECTORS] = x[i];
}

/* The even codes, and then the odd ones. */
CPU_INLINE void load_fp8(vf values[GROUP_VECTORS], group_kind kind, const uint8_t *codes) {
    (void)kind;
    const vh pairs = (vh)v_in_register(v_load_words(codes));
    UNROLLED_FOR (int64_t odd = 0; odd < 2; odd++) {
        vh halves = (vh)_mm256_srai_epi16((__m256i)(odd ? pairs : pairs << 8), 1) & E4M3_IN_F16;
        values[2 * odd] = _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)halves));
        /* The upper half comes back through memory, which takes no vector unit. */
        __asm__("" : "+m"(halves));
        values[2 * odd + 1] = v_load(&halves, KBIT_F16, LANES);
    }
}

static void arrange_for_fp8(void *arranged, const float *x) {
    for (int64_t i = 0; i < CODE_GROUP; i++)
        ((float *)arranged)[i % 2 * HALF_GROUP + i / 2] = x[i];
}

static void multiply_int8(const cpu_dot4 *dot) {
    multiply_byte_dots(dot, (byte_style){load_int8, GROUP_INT8, TOP_BYTE_UNIT});
}

static void multiply_fp8(const cpu_dot4 *dot) {
    multiply_byte_dots(dot, (byte_style){load_fp8, GROUP_FP8, E4M3_UNIT});
}

void cpu_fill_avx2_bytes(cpu_kernels *kernels) {
    kernels->product.dot_int8_codes = byte_dot_kernel(arrange_for_int8, multiply_int8);
    kernels->product.dot_fp8_codes = byte_dot_kernel(arrange_for_fp8, multiply_fp8);
}
