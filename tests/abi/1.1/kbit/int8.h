/* LLM.int8: a row is stored as round_half_even(x * (127 / absmax)) with its f32 absmax. */
#ifndef KBIT_INT8_H
#define KBIT_INT8_H

#include "kbit/base.h"

KBIT_BEGIN_DECLS

/* The longest int8 product whose int32 sum is exact. A longer one is refused. */
enum { KBIT_INT8_MAX_K = 131072 };

typedef enum kbit_axis {
    KBIT_PER_ROW = 0,    /* one absmax for each row */
    KBIT_PER_COLUMN = 1, /* one for each column */
} kbit_axis;

/* With a threshold t > 0, values with |x| >= t are left out of the absmax and stored as 0. Per row,
 * the other codes in their columns are 0 too, and `outliers` marks those columns. If what counts
 * towards an absmax holds a NaN or an infinity, that absmax is NaN and its codes are 0. */
typedef struct kbit_int8_quantize_args {
    size_t struct_size;
    kbit_dtype dtype;
    kbit_axis axis;
    int64_t rows, columns;
    double threshold; /* rounded to f32; 0 is none */
    const void *x;
    int64_t ld_x;
    int8_t *codes;
    int64_t ld_codes;
    float *absmax;
    uint8_t *outliers; /* 0 or 1 for each column. Needed per row with a threshold; else optional */
} kbit_int8_quantize_args;

/* Finds the columns that hold a value with |x| >= threshold. A threshold of 0 finds none. */
typedef struct kbit_int8_outliers_args {
    size_t struct_size;
    kbit_dtype dtype;
    uint32_t reserved;
    int64_t rows, columns;
    double threshold;
    const void *x;
    int64_t ld_x;
    uint8_t *outliers; /* 0 or 1 for each column */
    int64_t *indices;  /* optional, room for `columns`: the first *count are set, in rising order */
    int64_t *count;    /* optional, one value */
} kbit_int8_outliers_args;

/* y = (code * absmax) * (1 / 127), in f32 and rounded once more to the dtype. */
typedef struct kbit_int8_dequantize_args {
    size_t struct_size;
    kbit_dtype dtype;
    kbit_axis axis;
    int64_t rows, columns;
    const int8_t *codes;
    int64_t ld_codes;
    const float *absmax;
    void *y;
    int64_t ld_y;
} kbit_int8_dequantize_args;

/* product[m, n] = x[m, k] · w[n, k]ᵀ, exactly. */
typedef struct kbit_int8_matmul_args {
    size_t struct_size;
    int64_t m, n, k;
    const int8_t *x;
    int64_t ld_x;
    const int8_t *w;
    int64_t ld_w;
    int32_t *product;
    int64_t ld_product;
} kbit_int8_matmul_args;

/* y[i, j] = product[i, j] * x_absmax[i] * w_absmax[j] / 127² + bias[j] */
typedef struct kbit_int8_rescale_args {
    size_t struct_size;
    kbit_dtype dtype; /* of bias and y */
    uint32_t reserved;
    int64_t m, n;
    const int32_t *product;
    int64_t ld_product;
    const float *x_absmax;
    const float *w_absmax;
    const void *bias; /* optional */
    void *y;
    int64_t ld_y;
} kbit_int8_rescale_args;

/* The whole layer: quantizes x by row, multiplies, rescales, and adds the bias and the product of
 * the outlier columns of x with the dequantized weights. On a GPU, lend it workspace: the kernel
 * that needs none is slow for more than a few rows. */
typedef struct kbit_int8_linear_args {
    size_t struct_size;
    kbit_dtype dtype; /* of x, bias and y */
    uint32_t reserved;
    int64_t m, n, k;
    double threshold;
    const void *x;
    int64_t ld_x;
    const int8_t *w; /* [n, k] */
    int64_t ld_w;
    const float *w_absmax; /* n */
    const void *bias;      /* optional, n */
    void *y;
    int64_t ld_y;
} kbit_int8_linear_args;

KBIT_END_DECLS

#endif
