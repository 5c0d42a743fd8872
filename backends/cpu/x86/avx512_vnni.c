/* int8 products with vpdpbusd, which multiplies unsigned bytes by signed ones. The weights get 128
 * added, and 128 times the sum of the activations is taken off. Sums may wrap on the way. */
#include "backends/cpu/vector/multiply.h"
#include "backends/cpu/x86/x86.h"

#define OFFSETS 0x80808080U

CPU_INLINE vu product_of_bytes(vu sums, vu weights, vu x) {
    return (vu)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)x);
}

static void multiply(const cpu_tile *tile) {
    multiply_tile(tile, NULL, product_of_bytes);
}

/* Here the offset goes on x, so that all its rows share the correction. */
CPU_INLINE vu product_of_int8(vu sums, const int8_t *w, const int8_t *x) {
    const vu excess = product_of_bytes(v_splat(0), v_splat(OFFSETS), v_load_words(w));
    return product_of_bytes(sums - excess, v_load_words(x) ^ OFFSETS, v_load_words(w));
}

static void dot_int8(int32_t *sums, int64_t sums_stride, const int8_t *x, int64_t x_stride,
                     int x_rows, const int8_t *w, int64_t count) {
    WITH_DOT_ROWS(x_rows, dot_int8_rows(product_of_int8, VECTOR_BYTES, sums, sums_stride, x,
                                        x_stride, ROWS, w, count))
}

void cpu_fill_avx512_vnni(cpu_kernels *kernels) {
    kernels->tile_int8 = tile_kernel("avx512vnni-tiles", WORD_OFFSET_I8, multiply);
    kernels->dot_int8 = (cpu_dot_int8_kernel){"avx512vnni-dots", dot_int8};
}
