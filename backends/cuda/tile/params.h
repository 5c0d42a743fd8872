/* What the host and the tile kernels share. pipeline.cuh describes them. */
#ifndef KBIT_CUDA_TILE_PARAMS_H
#define KBIT_CUDA_TILE_PARAMS_H

#include <cuda.h>

#include "backends/cuda/groups/params.h"
#include "backends/cuda/stream_k/params.h"
#include "backends/cuda/weights/traits.h"

enum {
    TILE_WIDTH = 128, /* output columns of a tile */
    TILE_THREADS = 384,
    TILE_ROW_BYTES = 128, /* of x, in one step along K */
    TILE_STEP_K = 64,     /* of floating-point values */
    TILE_F32_TERMS = 3,   /* bf16 values whose sum is exactly an f32 */
    TILE_TERM_RANK = 16,  /* of a low-rank term, in one stage */
    TILE_MOST_SPLITS = 8, /* the largest cluster that every Hopper GPU can run */
};

typedef enum {
    TILE_FORWARD_F32,
    TILE_FORWARD_F16,
    TILE_FORWARD_BF16,
    TILE_BACKWARD_F32,
    TILE_BACKWARD_F16,
    TILE_BACKWARD_BF16,
    TILE_INT8,
} tile_op;

/* A matrix of bytes, read in boxes. Outside it, a box holds zeros. */
typedef struct {
    CUtensorMap map; /* for TMA; the other fields are for cp.async */
    const uint8_t *base;
    int64_t pitch;
    int32_t rows, row_bytes;
} tile_source;

typedef struct {
    tile_source x, w;
    CUtensorMap low, adapter; /* the factors of a low-rank term, in place of x and w */
    union {
        matmul_params product;
        int8_product_params int8;
    };
    group_range range;
    int32_t width;
    int32_t tile_rows; /* of x; in shared memory the rest of the height is stale */
    int32_t first_column_tile, column_tiles; /* of this launch */
    int32_t stages;                          /* along all of K */
    int32_t splits; /* blocks of a cluster that share a tile, each with a part of K */
    stream_k_params cut;
    int32_t term_stages;
    scale_layout scales;
    int32_t fine_scales; /* log2 of the scales that a stored row has in a step */
    int32_t constant_weights;
} tile_params;

typedef struct {
    const void *function; /* NULL ends a list */
    kernel_names names;
    tile_op op;
    uint32_t traits;
    int least_span_shift;
    int takes_runs; /* instead it takes only blocks of 16 whose scales come four to a load */
    int height;     /* rows of x in a tile */
    int stage_k;    /* values */
    int w_box_rows, w_box_bytes;
    int shared_bytes;
    int resident; /* blocks per multiprocessor */
} tile_kernel;

/* Writes f32 activations as the tile kernels read them: a row is, for each step, the 64 leading
 * terms, then the 64 middle and the 64 last ones. */
typedef struct {
    const float *x;
    uint16_t *terms;
    int64_t rows, k, ld_x, steps;
} split_params;

#ifdef __cplusplus
extern "C" {
#endif
extern const void *const split_f32_kernel;
/* Each op's kernels, by rising height. */
extern const tile_kernel mma_tile_kernels[];
extern const tile_kernel wgmma_tile_kernels[];
/* For blocks of 16, and for zero points and 8-bit codes. */
extern const tile_kernel wgmma_fine_tile_kernels[];
extern const tile_kernel wgmma_packed_tile_kernels[];
#ifdef __cplusplus
}
#endif

#endif
