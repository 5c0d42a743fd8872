/* The kernels tuned for AMD, and their shapes. Both the host and the device compile this file. */
#ifndef KBIT_HIP_TUNED_H
#define KBIT_HIP_TUNED_H

/* As in kernel_list.h. The planner counts on this order. */
#define HIP_DOT_KERNELS(X)                                                                         \
    X(dot_single_f16, matmul_params)                                                               \
    X(dot_single_bf16, matmul_params)                                                              \
    X(dot_batch_f16, matmul_params)                                                                \
    X(dot_batch_bf16, matmul_params)                                                               \
    X(dot_single_packed_f16, matmul_params)                                                        \
    X(dot_single_packed_bf16, matmul_params)                                                       \
    X(dot_batch_packed_f16, matmul_params)                                                         \
    X(dot_batch_packed_bf16, matmul_params)                                                        \
    X(dot_int8, int8_product_params)

#define HIP_MATRIX_KERNELS(X)                                                                      \
    X(matrix_short_f16, matmul_params)                                                             \
    X(matrix_short_bf16, matmul_params)                                                            \
    X(matrix_tall_f16, matmul_params)                                                              \
    X(matrix_tall_bf16, matmul_params)                                                             \
    X(matrix_short_packed_f16, matmul_params)                                                      \
    X(matrix_short_packed_bf16, matmul_params)                                                     \
    X(matrix_tall_packed_f16, matmul_params)                                                       \
    X(matrix_tall_packed_bf16, matmul_params)                                                      \
    X(matrix_short_int8, int8_product_params)                                                      \
    X(matrix_tall_int8, int8_product_params)

#define TO_PACKED_KERNEL 4 /* from a kernel for flat weights, in those lists */

#define CHUNK_BYTES 16 /* every load from global memory */
#define CHUNK_CODES 32 /* 4-bit weights in a chunk. Only packed ones change scale in its middle */

#define DOT_BATCH 4        /* rows of x that the batch and int8 kernels take at once */
#define DOT_WAVE_COLUMNS 4 /* rows of the weights that one wave multiplies */

/* A group's tile of the result. */
#define SHORT_TILE_ROWS 32
#define SHORT_TILE_COLUMNS 64
#define TALL_TILE_ROWS 128
#define TALL_TILE_COLUMNS 128

#endif
