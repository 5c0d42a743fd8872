#include "backends/hip/kernels/dot.h"

#ifdef MATRIX_STEP_BYTES
#include "backends/hip/kernels/matrix.h"
#endif
