/* What the int8 GEMV on tensor cores and its planner share. It takes int8_product_params. */
#ifndef KBIT_CUDA_IMMA_PARAMS_H
#define KBIT_CUDA_IMMA_PARAMS_H

enum {
    IMMA_WIDTH = 32,   /* output columns of a block */
    IMMA_STEP_K = 128, /* codes of each row that a warp takes at once */
    IMMA_FEWEST_WARPS = 4,
    IMMA_MOST_WARPS = 16,
};

typedef struct {
    const void *function; /* NULL ends the list */
    const char *name;
    int height; /* rows of x that a block takes; it rises along the list */
} imma_kernel;

#ifdef __cplusplus
extern "C" {
#endif
extern const imma_kernel imma_kernels[];
#ifdef __cplusplus
}
#endif

#endif
