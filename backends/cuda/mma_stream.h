/* What the host and the kernels of mma_stream.cu share. */
#ifndef KBIT_CUDA_MMA_STREAM_H
#define KBIT_CUDA_MMA_STREAM_H

#include "backends/gpu/params.h"

enum {
    STREAM_UNIT = 16, /* weight rows of one mma */
    STREAM_BATCH = 8, /* rows of x of one mma */
    STREAM_SLOTS = 4, /* pieces of 16 x 128 weights that a warp keeps in flight */
    STREAM_MOST_WARPS = 16,
    STREAM_SUM_PITCH = STREAM_UNIT * STREAM_SLOTS + 4,
    STREAM_TABLE_BYTES = 33 << 10, /* the pair table and the nested codebook */
    STREAM_SCALE_RUN = 16,         /* scales that a thread decodes at once */
};

/* Where scale i lies in shared memory: a gap every 64 keeps rows in different banks. */
#define STREAM_SCALE_POSITION(i) ((i) + 2 * ((i) >> 6))

typedef struct {
    matmul_params product;
    uint32_t units_per_block;
    uint32_t batches;  /* blocks that share the same weights, each for other rows of x */
    uint32_t sum_rows; /* rows of x that the partial sums have room for */
    uint32_t constant_weights;
    uint32_t prefetch_bytes;
} stream_params;

/* By dtype (f16, bf16), batches of x (1, 2) and units per pass (2, 4). */
#ifdef __cplusplus
extern "C"
#else
extern
#endif
    const void *const stream_kernels[2][2][2];

#endif
