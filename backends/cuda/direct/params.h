/* What the direct kernels and their planner share. reader.cuh describes them. */
#ifndef KBIT_CUDA_DIRECT_PARAMS_H
#define KBIT_CUDA_DIRECT_PARAMS_H

#include "backends/cuda/groups/params.h"
#include "backends/cuda/stream_k/params.h"
#include "backends/cuda/weights/traits.h"

enum {
    DIRECT_STEP_K = 128,    /* values of each weight row that a warp takes at once */
    DIRECT_PIECE_SHIFT = 5, /* a piece is the 32 values of a row that one lane loads */
    DIRECT_GEMV_WARPS = 16,
    DIRECT_GEMV_HEIGHT = 8,
    DIRECT_GEMV_WIDTH = 32,
    /* Of row_reader.cuh, for 4-bit codes. */
    DIRECT_ROW_TRAITS = (CUDA_NIBBLE_TRAITS | TRAIT_ZERO_POINTS) & ~TRAIT_NESTED_OFFSETS,
};

typedef struct {
    matmul_params product;
    scale_layout scales;
    int32_t fine_scales; /* a scale may change every 32 values, rather than every 64 */
    int32_t steps;       /* along all of K */
    /* Of the GEMV. */
    group_range range;
    int32_t splits; /* warps of a team */
    /* Of the GEMM. */
    int32_t row_tiles; /* as ROW_TILE_SLOTS counts them */
    int32_t tiles;
    stream_k_params cut;
} direct_params;

typedef struct {
    const void *function; /* NULL ends a list */
    kernel_names names;
    int dtype;
    uint32_t traits;
    int for_turing;    /* it uses no instruction that sm_75 lacks */
    int height, width; /* of a tile: rows of x, and output columns */
    int stage_steps;
    int threads, shared_bytes;
} direct_kernel;

#ifdef __cplusplus
extern "C" {
#endif
extern const direct_kernel direct_gemv_kernels[];
extern const direct_kernel direct_gemm_kernels[];
#ifdef __cplusplus
}
#endif

#endif
