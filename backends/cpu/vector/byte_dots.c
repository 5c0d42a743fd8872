/* The dot kernels for 8-bit codes, which are decoded in their stored order. */
#include "backends/cpu/vector/byte_dots.h"
#include "backends/cpu/vector/vector.h"

static void arrange(void *arranged, const float *x) {
    memcpy(arranged, x, CODE_GROUP * sizeof *x);
}

static void multiply_fp8(const cpu_dot4 *dot) {
    multiply_byte_dots(dot, (byte_style){load_byte_group, GROUP_FP8, E4M3_UNIT});
}

static void multiply_int8(const cpu_dot4 *dot) {
    multiply_byte_dots(dot, (byte_style){load_byte_group, GROUP_INT8, 1.0F});
}

void TIERED(cpu_fill_byte_dots)(cpu_kernels *kernels) {
    kernels->product.dot_fp8_codes = byte_dot_kernel(arrange, multiply_fp8);
    kernels->product.dot_int8_codes = byte_dot_kernel(arrange, multiply_int8);
}
