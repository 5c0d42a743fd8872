/* Products with low-bit and dense weights. Activations, bias and result share one dtype. Sums are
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
    /* Since 1.2. With a rank, y also gets low[m, rank] · up[n, rank]ᵀ. For LoRA, `low` is x · Aᵀ
     * times the scaling, and `up` is B. y may be rounded to the dtype before the term is added. */
    int64_t rank;
    const void *low;
    int64_t ld_low;
    const void *up;
    int64_t ld_up;
} kbit_matmul4_args;

enum { KBIT_MOST_PRODUCTS = 4 };

/* Since 1.2. Several weights on one input, such as q, k and v, in one launch where a backend can.
 * The products have the same dtype, m, k, x and ld_x, and their weights may differ in any way. Sums
 * may run in another order than in separate calls. */
typedef struct kbit_matmul4_multi_args {
    size_t struct_size;
    int64_t count; /* up to KBIT_MOST_PRODUCTS */
    const kbit_matmul4_args *const *products;
} kbit_matmul4_multi_args;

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
    /* Since 1.2. With a rank, dx also gets low[m, rank] · down[rank, k]. For LoRA, `low` is dy · B
     * times the scaling, and `down` is A. */
    int64_t rank;
    const void *low;
    int64_t ld_low;
    const void *down;
    int64_t ld_down;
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
    uint64_t flags; /* since 1.2 */
} kbit_matmul_args;

enum {
    KBIT_MATMUL_ACCUMULATE = 1 << 0, /* adds the result to what y holds, and rounds once */
};

/* Since 1.2. y[i, j] = x[i, order[j]]. GPTQ's act-order weights have their columns sorted by block,
 * and take x in that order; the inverse order restores dx, or decoded weights.
 *
 * Each entry of the order lies in [0, columns). A CPU device refuses others, and a GPU reads some
 * other column. */
typedef struct kbit_gather_columns_args {
    size_t struct_size;
    kbit_dtype dtype;
    uint32_t reserved;
    int64_t m, columns;
    const void *x;
    int64_t ld_x;
    const int32_t *order; /* `columns`, for each group */
    void *y;
    int64_t ld_y;
    int64_t groups;         /* optional, as in kbit_matmul4_grouped_args */
    const int64_t *offsets; /* the same */
} kbit_gather_columns_args;

KBIT_END_DECLS

#endif
