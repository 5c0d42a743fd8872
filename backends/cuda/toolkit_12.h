/* CUDA 13's names for the functions of CUDA 12. The build puts this before each C file. */
#ifndef KBIT_CUDA_TOOLKIT_12_H
#define KBIT_CUDA_TOOLKIT_12_H

#include <cuda_runtime_api.h>

#define cudaMemPrefetchAsync cudaMemPrefetchAsync_v2

#endif
