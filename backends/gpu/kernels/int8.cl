#include "backends/gpu/kernels/int8_gemv.h"
#include "backends/gpu/kernels/int8_matrix.h"
#include "backends/gpu/kernels/int8_multiply.h"
