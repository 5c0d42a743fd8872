/* What the host and the kernels that round to int8 share. backends/gpu/plan_rounded.c has the
 * method. */
#ifndef KBIT_CUDA_ROUNDED_PARAMS_H
#define KBIT_CUDA_ROUNDED_PARAMS_H

#include "backends/gpu/params.h"

enum {
    ROUND_WARP_VALUES = 2048, /* of a row, which one warp holds */
    ROUND_MOST_WARPS = 24,    /* of a block that takes rows, and of a multiprocessor */
    ROUND_MOST_TEAMS = 15,    /* each has a barrier */
    ROUND_COLUMN_WARPS = 8,
    ROUND_COLUMN_RESIDENT = 2,
};

/* The first three are numbered as in kernels/packed.h. */
enum { ROUND_FLAT, ROUND_NIBBLES, ROUND_BYTES, ROUND_F16, ROUND_BF16, ROUND_SOURCES };

#ifdef __cplusplus
extern "C" {
#endif
extern const void *const round_rows_kernels[ROUND_SOURCES];
extern const void *const round_columns_kernels[ROUND_F16][2]; /* by `measures` */
#ifdef __cplusplus
}
#endif

#endif
