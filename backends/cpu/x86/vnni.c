/* int8 products with vpdpbusd, which multiplies unsigned bytes by signed ones. The weights get 128
 * added, and 128 times the sum of the activations is taken off. Sums may wrap on the way. */
#include "backends/cpu/x86/rounded.h"
#include "backends/cpu/x86/x86.h"

enum { ROUNDED_DOTS_MAX_ROWS = 8 };

CPU_INLINE vu product_of_bytes(vu sums, vu weights, vu x) {
    return (vu)VNNI(dpbusd)((vx)sums, (vx)weights, (vx)x);
}

static void multiply(const cpu_tile *tile) {
    multiply_tile(tile, NULL, product_of_bytes);
}

/* Here the offset goes on x, so that all its rows share the correction. */
CPU_INLINE vu product_of_int8(vu sums, const int8_t *w, const int8_t *x) {
    const vu excess = product_of_bytes(v_splat(0), v_splat(BYTE_OFFSETS), v_load_words(w));
    return product_of_bytes(sums - excess, v_load_words(x) ^ BYTE_OFFSETS, v_load_words(w));
}

static void dot_int8(int32_t *sums, int64_t sums_stride, const int8_t *x, int64_t x_stride,
                     int x_rows, const int8_t *w, int64_t count) {
    WITH_DOT_ROWS(x_rows, dot_int8_rows(product_of_int8, VECTOR_BYTES, sums, sums_stride, x,
                                        x_stride, ROWS, w, count))
}

static void multiply_rounded(const cpu_tile *tile) {
    multiply_rounded_tile(tile, WORD_OFFSET_I8, product_of_bytes);
}

/* The excess is kept negated, to start the sum. */
CPU_INLINE vu product_of_step(const vu weights[2], const rounded_step *x) {
    return product_of_bytes(product_of_bytes(x->excess, weights[0], x->bytes[0]), weights[1],
                            x->bytes[1]);
}

static void arrange_rounded(void *arranged, const float *x) {
    rounded_step step = round_step(x, INT8_MAX);
    step.excess = -product_of_step((vu[]){v_splat(BYTE_OFFSETS), v_splat(BYTE_OFFSETS)}, &step);
    *(rounded_step *)arranged = step;
}

CPU_INLINE void dot_step(int x_rows, vf sums[DOT_ROWS], const whole_step *weights, vf scales,
                         const vu *x) {
    rounded_dot_step(product_of_step, x_rows, sums, weights, scales, x);
}

static void dot_rounded(const cpu_dot4 *dot) {
    multiply_rounded_dots(dot, dot_step);
}

void TIERED(cpu_fill_vnni)(cpu_kernels *kernels) {
    kernels->product.rounded.tile =
        rounded_tile_kernel(CPU_TIER_NAME "-int8-tiles", WORD_OFFSET_I8, multiply_rounded);
    kernels->product.rounded.dots = rounded_dot_kernel(
        CPU_TIER_NAME "-int8-dots", ROUNDED_DOTS_MAX_ROWS, arrange_rounded, dot_rounded);
    kernels->product.tile_int8 = tile_kernel(CPU_TIER_NAME "-tiles", WORD_OFFSET_I8, multiply);
    kernels->product.dot_int8 = (cpu_dot_int8_kernel){CPU_TIER_NAME "-dots", dot_int8};
}
