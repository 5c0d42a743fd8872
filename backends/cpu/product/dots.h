/* What the two halves of a product of a few rows share. */
#ifndef KBIT_CPU_DOTS_H
#define KBIT_CPU_DOTS_H

#include "backends/cpu/product/product.h"

/* Activations as a kernel reads them: sets of rows, each laid out as cpu_dot4.x. */
typedef struct {
    const cpu_dot4_kernel *kernel;
    int64_t set_rows, row_bytes;
    bool is_sliced; /* along K */
    int64_t at;     /* in the scratch */
} dots_rows;

typedef struct {
    const cpu_kernels *kernels;
    const cpu_product *product;
    const cpu_matrix_dot4_kernel *matrix; /* if the kernel is of that kind */
    cpu_input_form form;
    dots_rows all;
    dots_rows declined;        /* for dot4_f32, each in a set of its own */
    uint32_t declined_mask;    /* a bit for each row that is there too */
    int64_t sums_at, row_sums; /* [m][row_sums], if the form has a sums_shift */
    int64_t bytes;
    char *scratch;
} dots_input;

/* Its all.kernel is NULL if no dot kernel takes the product, whose weights are codes. */
dots_input cpu_dots_input_for(const cpu_kernels *kernels, const cpu_product *product);

/* Fills the first `bytes` of the scratch. */
void cpu_dots_prepare(const cpu_run *run, dots_input *input, char *scratch);

#endif
