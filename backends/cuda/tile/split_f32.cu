/* Prepares f32 activations for the tile kernels; see split_params. */
#include "backends/cuda/tile/split_f32.cuh"

static __global__ void __launch_bounds__(GPU_GROUP)
    split_f32(const __grid_constant__ split_params p) {
    constexpr int RUNS = TILE_STEP_K / 8;
    wait_for_inputs();
    for (int64_t run = (int64_t)blockIdx.x * GPU_GROUP + threadIdx.x; run < p.rows * p.steps * RUNS;
         run += (int64_t)gridDim.x * GPU_GROUP) {
        const int64_t row = run / (p.steps * RUNS);
        const int64_t k = (run - row * p.steps * RUNS) * 8;
        float v[8];
        load8(GPU_F32, p.x, row * p.ld_x + k, valid_part(p.k - k, 8), v);
        uint4 *out = (uint4 *)p.terms + run / RUNS * TILE_F32_TERMS * RUNS + run % RUNS;
        KB_UNROLL
        for (int term = 0; term < TILE_F32_TERMS; term++)
            out[term * RUNS] = make_uint4(take_terms(v[0], v[1]), take_terms(v[2], v[3]),
                                          take_terms(v[4], v[5]), take_terms(v[6], v[7]));
    }
}

extern "C" const void *const split_f32_kernel = (const void *)split_f32;
