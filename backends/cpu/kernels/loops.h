#ifndef KBIT_CPU_LOOPS_H
#define KBIT_CPU_LOOPS_H

#include "backends/cpu/kernels/kernels.h"

void cpu_fill_loops_portable(cpu_kernels *kernels);
void cpu_fill_loops_avx2(cpu_kernels *kernels);
void cpu_fill_loops_avx512(cpu_kernels *kernels);

#endif
