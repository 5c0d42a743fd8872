/* Every portable kernel, as X(name, parameter type), by the source that defines
 * it. The backends build their tables from these lists, so a missing kernel fails the build. The
 * instances of one kernel for each dtype are consecutive, in kbit_dtype's order. */
#ifndef KBIT_GPU_KERNEL_LIST_H
#define KBIT_GPU_KERNEL_LIST_H

#define GPU_EACH_DTYPE(X, name, type) X(name##_f32, type) X(name##_f16, type) X(name##_bf16, type)

#define GPU_CODEC_KERNELS(X)                                                                       \
    GPU_EACH_DTYPE(X, quantize4, quantize4_params)                                                 \
    GPU_EACH_DTYPE(X, dequantize4, dequantize4_params)                                             \
    GPU_EACH_DTYPE(X, dequantize4_packed, dequantize4_params)                                      \
    X(absmax_sum, absmax_sum_params)                                                               \
    X(nest_scales, codec8_params)                                                                  \
    GPU_EACH_DTYPE(X, quantize8, codec8_params)                                                    \
    X(quantize8_any, codec8_params)                                                                \
    GPU_EACH_DTYPE(X, dequantize8, codec8_params)                                                  \
    X(dequantize8_any, codec8_params)

#define GPU_MATMUL_KERNELS(X)                                                                      \
    GPU_EACH_DTYPE(X, gemv4_m1, matmul_params)                                                     \
    GPU_EACH_DTYPE(X, gemv4_m4, matmul_params)                                                     \
    GPU_EACH_DTYPE(X, gemv4_m8, matmul_params)                                                     \
    GPU_EACH_DTYPE(X, gemv4_m16, matmul_params)                                                    \
    X(gemv4_m1_packed4, matmul_params)                                                             \
    X(gemv4_m1_packed8, matmul_params)                                                             \
    X(gemv4_m4_packed4, matmul_params)                                                             \
    X(gemv4_m4_packed8, matmul_params)                                                             \
    X(gemv4_m8_packed4, matmul_params)                                                             \
    X(gemv4_m8_packed8, matmul_params)                                                             \
    X(gemv4_m16_packed4, matmul_params)                                                            \
    X(gemv4_m16_packed8, matmul_params)                                                            \
    X(gemv4_single, matmul_params)                                                                 \
    X(gemv4_batch, matmul_params)                                                                  \
    X(gemv4_single_packed, matmul_params)                                                          \
    X(matmul_tile, matmul_params)                                                                  \
    X(matmul_tile_packed, matmul_params)                                                           \
    X(gather_columns, matmul_params)                                                               \
    X(round_lines, rounding_params)

#define GPU_INT8_KERNELS(X)                                                                        \
    X(int8_flag, int8_params)                                                                      \
    X(int8_list, int8_params)                                                                      \
    X(int8_quantize_rows, int8_params)                                                             \
    X(int8_quantize_columns, int8_params)                                                          \
    X(int8_dequantize, int8_params)                                                                \
    X(int8_gemv_m4, int8_product_params)                                                           \
    X(int8_gemv_m8, int8_product_params)                                                           \
    X(int8_tile, int8_product_params)                                                              \
    X(int8_rescale, int8_product_params)                                                           \
    X(int8_linear_direct, int8_product_params)

#define GPU_OPTIMIZER_KERNELS(X)                                                                   \
    GPU_EACH_DTYPE(X, adam8, step_params)                                                          \
    X(step8, step_params)                                                                          \
    X(step32, step_params)

#define GPU_KERNELS(X)                                                                             \
    GPU_CODEC_KERNELS(X) GPU_MATMUL_KERNELS(X) GPU_INT8_KERNELS(X) GPU_OPTIMIZER_KERNELS(X)

/* Groups per compute unit that the planner starts for kernels that load tables, and that the
 * compiler is asked to leave room for. */
#define GPU_CODEC_RESIDENT 4
#define GPU_ADAM8_RESIDENT 3
#define GPU_STEP_RESIDENT 2

#endif
