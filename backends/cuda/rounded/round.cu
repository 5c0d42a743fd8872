/* The kernels that round a product's operands to int8, from Ampere on. */
#include "backends/gpu/dialect.h"

#include "backends/cuda/rounded/params.h"

#if __CUDA_ARCH__ >= 800
#include "backends/cuda/rounded/columns.cuh"
#include "backends/cuda/rounded/rows.cuh"
#endif

namespace {

template <int SOURCE>
__global__ void __launch_bounds__(32 * ROUND_MOST_WARPS, 1)
    rows_kernel(const __grid_constant__ rounding_params p) {
#if __CUDA_ARCH__ >= 800
    if constexpr (SOURCE < ROUND_F16)
        round_weight_rows<SOURCE>(p);
    else
        round_x<SOURCE == ROUND_F16 ? GPU_F16 : GPU_BF16>(p);
#endif
}

template <int SOURCE, bool MEASURES>
__global__ void __launch_bounds__(32 * ROUND_COLUMN_WARPS, ROUND_COLUMN_RESIDENT)
    columns_kernel(const __grid_constant__ rounding_params p) {
#if __CUDA_ARCH__ >= 800
    round_columns<SOURCE, MEASURES>(p);
#endif
}

} // namespace

extern "C" const void *const round_rows_kernels[] = {
    (const void *)rows_kernel<ROUND_FLAT>,  (const void *)rows_kernel<ROUND_NIBBLES>,
    (const void *)rows_kernel<ROUND_BYTES>, (const void *)rows_kernel<ROUND_F16>,
    (const void *)rows_kernel<ROUND_BF16>,
};

#define BOTH_PASSES(source)                                                                        \
    { (const void *)columns_kernel<source, false>, (const void *)columns_kernel<source, true> }
extern "C" const void *const round_columns_kernels[][2] = {
    BOTH_PASSES(ROUND_FLAT), BOTH_PASSES(ROUND_NIBBLES), BOTH_PASSES(ROUND_BYTES)};
