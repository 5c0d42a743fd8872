#ifndef KBIT_CPU_VECTOR_H
#define KBIT_CPU_VECTOR_H

#include "backends/cpu/kernels/kernels.h"

void cpu_fill_byte_dots_avx512(cpu_kernels *kernels);
void cpu_fill_byte_dots_neon(cpu_kernels *kernels);
void cpu_fill_codec_avx2(cpu_kernels *kernels);
void cpu_fill_codec_avx512(cpu_kernels *kernels);
void cpu_fill_codec_neon(cpu_kernels *kernels);
void cpu_fill_codec4_avx2(cpu_kernels *kernels);
void cpu_fill_codec4_avx512(cpu_kernels *kernels);
void cpu_fill_zero_points_avx2(cpu_kernels *kernels);
void cpu_fill_zero_points_avx512(cpu_kernels *kernels);
void cpu_fill_zero_points_neon(cpu_kernels *kernels);
void cpu_fill_product_avx2(cpu_kernels *kernels);
void cpu_fill_product_avx512(cpu_kernels *kernels);
void cpu_fill_strips_avx2(cpu_kernels *kernels);
void cpu_fill_strips_avx512(cpu_kernels *kernels);
void cpu_fill_strips_neon(cpu_kernels *kernels);

#endif
