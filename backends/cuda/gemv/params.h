/* What the GEMV kernels and their planner share. */
#ifndef KBIT_CUDA_GEMV_PARAMS_H
#define KBIT_CUDA_GEMV_PARAMS_H

#include "backends/gpu/params.h"

enum {
    GEMV_UNIT = 16,          /* weight rows of one mma */
    GEMV_PIECE_BYTES = 1024, /* a unit by 128 values: what a warp takes at once */
    GEMV_MOST_WARPS = 16,
    GEMV_RING = 4, /* pieces that a warp has on their way; more would only delay its loads of x */
    GEMV_SUM_PADDING = 4,        /* keeps the partial sums of two rows of x in different banks */
    GEMV_TABLE_BYTES = 33 << 10, /* a pair_table */
    GEMV_SCALE_RUN = 16,         /* scales that a thread decodes at once */
};

/* Where scale i lies in shared memory: a gap every 64 keeps rows in different banks. */
#define GEMV_SCALE_POSITION(i) ((i) + 2 * ((i) >> 6))

typedef struct {
    matmul_params product;
    uint32_t units_per_block;
    uint32_t sum_shift; /* the warps' sums are added up 2^sum_shift weight rows at a time */
    uint32_t scales_at; /* in shared memory, after the table, the rings and the partial sums */
    uint32_t constant_weights;
} gemv_params;

typedef struct {
    const void *function; /* NULL ends the list */
    const char *name;
    int dtype;
    int x_rows; /* the most that it takes */
} gemv_kernel;

#ifdef __cplusplus
extern "C" {
#endif
/* Each dtype's kernels, by rising rows. */
extern const gemv_kernel gemv_kernels[];
#ifdef __cplusplus
}
#endif

#endif
