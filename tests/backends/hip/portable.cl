#include "backends/gpu/kernels/codec.cl"
#include "backends/gpu/kernels/int8.cl"
#include "backends/gpu/kernels/matmul.cl"
#include "backends/gpu/kernels/optimizer.cl"
