/* The classic fault of a port from CDNA: a reduction that takes a wave for 64 lanes. */
#include "backends/gpu/kernels/access.h"

#undef GPU_TEAM
#define GPU_TEAM 64
#include "backends/gpu/kernels/matmul.cl"
