/* Which part of a product each launch computes, worked out from its grid and parameters in the way
 * that the kernel does. */
#ifndef KBIT_TESTS_CUDA_COVERAGE_H
#define KBIT_TESTS_CUDA_COVERAGE_H

#include "backends/cuda/device.h"

/* The terms of a product are the cells of a box: rows of x, by output columns, by K. Each cell has
 * a pseudo-random weight, so a sum equals that of the whole box only if it has each cell once. */
typedef struct {
    int64_t width, k;
    const char *y; /* a launch may start at a later row */
    int64_t y_row_bytes;
    uint64_t sum;
    const char *workspace;
    int64_t terms_end, workspace_end; /* in bytes; the terms are those of f32 activations */
} coverage;

uint64_t coverage_of_rows(const coverage *c, int64_t first_row, int64_t end_row);

/* Fails the test for an unknown kernel, or if a block would overrun its shared memory. */
void coverage_add(coverage *c, const cuda_grid *grid, const void *params);

#endif
