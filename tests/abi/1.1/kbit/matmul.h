/* Products with 4-bit and dense weights. Activations, bias and result share one dtype. Sums are
 * kept in f32; an empty sum is 0. */
#ifndef KBIT_MATMUL_H
#define KBIT_MATMUL_H

#include "kbit/blockwise.h"

KBIT_BEGIN_DECLS

/* y[m, n] = x[m, k] · W[n, k]ᵀ + bias */
typedef struct kbit_matmul4_args {
    size_t struct_size;
    kbit_dtype dtype;
    uint32_t reserved;
    int64_t m, n, k;
    const void *x;
    int64_t ld_x;
    const kbit_weight4 *weight;
    const void *bias; /* optional, n */
    void *y;
    int64_t ld_y;
} kbit_matmul4_args;

/* dx[m, k] = dy[m, n] · W[n, k] */
typedef struct kbit_matmul4_backward_args {
    size_t struct_size;
    kbit_dtype dtype;
    uint32_t reserved;
    int64_t m, n, k;
    const void *dy;
    int64_t ld_dy;
    const kbit_weight4 *weight;
    void *dx;
    int64_t ld_dx;
} kbit_matmul4_backward_args;

/* For each group g, rows [offsets[g], offsets[g + 1]) of y = those rows of x · W[g]ᵀ + bias[g].
 * W is one tensor [groups, n, k]. Groups may be empty; rows in no group are not written.
 *
 * The offsets must not fall, and lie in [0, m]. A CPU device refuses others. A GPU cannot without
 * synchronizing: it stays inside the buffers, and the rows concerned are unspecified. */
typedef struct kbit_matmul4_grouped_args {
    size_t struct_size;
    kbit_dtype dtype;
    uint32_t reserved;
    int64_t m, n, k;
    int64_t groups;
    const int64_t *offsets; /* groups + 1, in device memory */
    const void *x;
    int64_t ld_x;
    const kbit_weight4 *weight;
    const void *bias; /* optional, [groups, n] */
    void *y;
    int64_t ld_y;
} kbit_matmul4_grouped_args;

/* The same rows of dx = those of dy · W[g]. */
typedef struct kbit_matmul4_grouped_backward_args {
    size_t struct_size;
    kbit_dtype dtype;
    uint32_t reserved;
    int64_t m, n, k;
    int64_t groups;
    const int64_t *offsets;
    const void *dy;
    int64_t ld_dy;
    const kbit_weight4 *weight;
    void *dx;
    int64_t ld_dx;
} kbit_matmul4_grouped_backward_args;

typedef enum kbit_layout {
    KBIT_LAYOUT_NK = 0, /* w is [n, k], as in a linear layer: y = x · wᵀ */
    KBIT_LAYOUT_KN = 1, /* w is [k, n]: y = x · w */
} kbit_layout;

/* y[m, n] = x[m, k] times dense weights, plus bias. The core composes the 4-bit products from this
 * and dequantize4 when a plugin lacks them. */
typedef struct kbit_matmul_args {
    size_t struct_size;
    kbit_dtype dtype;
    kbit_layout layout;
    int64_t m, n, k;
    const void *x;
    int64_t ld_x;
    const void *w;
    int64_t ld_w;
    const void *bias; /* optional, n */
    void *y;
    int64_t ld_y;
    /* Since 1.1. With groups, w holds that many matrices, whose rows are all ld_w apart, and the
     * offsets and the bias are those of kbit_matmul4_grouped_args. */
    int64_t groups;
    const int64_t *offsets;
} kbit_matmul_args;

KBIT_END_DECLS

#endif
