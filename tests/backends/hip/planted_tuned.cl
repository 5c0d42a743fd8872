/* Tuned kernels that run, but wrongly: RDNA 4's order of sums on RDNA 3, and bytes swapped in the
 * dot kernels' table. */
#include "backends/hip/kernels/isa.h"

#undef MATRIX_SUM_ROW
#define MATRIX_SUM_ROW(lane, i) ((lane) / 16 * 8 + (i))
#include "backends/hip/kernels/matrix.h"

#define pick_bytes(low, high, selectors) pick_bytes(high, low, selectors)
#include "backends/hip/kernels/dot.h"
