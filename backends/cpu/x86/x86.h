/* Kernels for one extension each. They overwrite a table that holds the tier below. */
#ifndef KBIT_CPU_X86_H
#define KBIT_CPU_X86_H

#include "backends/cpu/kernels/kernels.h"

void cpu_fill_adam_avx2(cpu_kernels *kernels);
void cpu_fill_adam_avx512(cpu_kernels *kernels);
void cpu_fill_rounded_avx2(cpu_kernels *kernels);
void cpu_fill_rounded_avx512(cpu_kernels *kernels);
void cpu_fill_avx2_bytes(cpu_kernels *kernels);
void cpu_fill_avx2_rounded(cpu_kernels *kernels);
void cpu_fill_fixed_avx2(cpu_kernels *kernels);
void cpu_fill_fixed_avxvnni(cpu_kernels *kernels);
void cpu_fill_fixed_avx512(cpu_kernels *kernels);
void cpu_fill_fixed_avx512vnni(cpu_kernels *kernels);
void cpu_fill_avx512_gather(cpu_kernels *kernels);
void cpu_fill_vnni_avxvnni(cpu_kernels *kernels);
void cpu_fill_vnni_avx512vnni(cpu_kernels *kernels);
void cpu_fill_avx512_bf16(cpu_kernels *kernels);
void cpu_fill_amx(cpu_kernels *kernels);
void cpu_fill_amx_dots(cpu_kernels *kernels);

#endif
