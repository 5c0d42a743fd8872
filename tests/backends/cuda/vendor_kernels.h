#ifndef KBIT_TESTS_CUDA_VENDOR_KERNELS_H
#define KBIT_TESTS_CUDA_VENDOR_KERNELS_H

#include <stdint.h>

void run_serially(const void *kernel, uint32_t groups, const void *params);

#endif
