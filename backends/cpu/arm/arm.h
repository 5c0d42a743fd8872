/* Each of these overwrites a table that holds the tier below. */
#ifndef KBIT_CPU_ARM_H
#define KBIT_CPU_ARM_H

#include "backends/cpu/kernels/kernels.h"

void cpu_fill_neon_codec4(cpu_kernels *kernels);
void cpu_fill_neon_product(cpu_kernels *kernels);
void cpu_fill_neon_int8(cpu_kernels *kernels);
void cpu_fill_dotprod(cpu_kernels *kernels);
void cpu_fill_bfdot(cpu_kernels *kernels);

#endif
