/* What the planners of the op families share. */
#ifndef KBIT_GPU_PLAN_H
#define KBIT_GPU_PLAN_H

#include "backends/gpu/gpu.h"

/* The ops that have a kernel. The core composes or stages any other. */
/* clang-format off */
#define GPU_OPS(X) \
    X(quantize4) X(dequantize4) X(quantize8) X(dequantize8) \
    X(matmul) X(matmul4) X(matmul4_backward) X(matmul4_grouped) X(matmul4_grouped_backward) \
    X(int8_quantize) X(int8_outliers) X(int8_dequantize) \
    X(int8_matmul) X(int8_rescale) X(int8_linear) \
    X(optimizer_step) X(matmul4_multi) X(gather_columns)
/* clang-format on */

#define GPU_DECLARE_OP(name)                                                                       \
    kbit_status gpu_##name(void *device, const kbit_##name##_args *args, kbit_call *call);
GPU_OPS(GPU_DECLARE_OP)
#undef GPU_DECLARE_OP

/* What kernels/packed.h decodes beyond FLAT_TRAITS. */
#define PACKED_TRAITS                                                                              \
    (TRAIT_ROW_BLOCKS | TRAIT_HALF_SCALES | TRAIT_ZERO_POINTS | TRAIT_FACTORS |                    \
     TRAITS_OF_BYTE_CODES)

/* Kernels loop over their work, so any number of groups does it all. */
enum { GPU_ANY_RESIDENT = 1 << 12 };

/* Starts a group for each of `items`, but at most `resident` per compute unit, and at least one.
 * On a query it does nothing. */
kbit_status gpu_launch(gpu_device *device, const kbit_call *call, gpu_kernel kernel, int64_t items,
                       int resident, const void *params, size_t params_size);

/* Returns from the planner if the launch fails. */
#define GPU_LAUNCH(device, call, kernel, items, resident, params)                                  \
    do {                                                                                           \
        const kbit_status launch_status =                                                          \
            gpu_launch(device, call, kernel, items, resident, params, sizeof *(params));           \
        if (launch_status != KBIT_OK)                                                              \
            return launch_status;                                                                  \
    } while (0)

static inline gpu_kernel gpu_for_dtype(gpu_kernel f32_kernel, kbit_dtype dtype) {
    return (gpu_kernel)(f32_kernel + (dtype - KBIT_F32));
}

static inline uint32_t gpu_log2(int64_t power_of_two) {
    return (uint32_t)__builtin_ctzll((unsigned long long)power_of_two);
}

/* A dtype of 0 stands for int8. */
static inline int64_t gpu_value_bytes(kbit_dtype dtype) {
    return dtype == KBIT_F32 ? 4 : dtype ? 2 : 1;
}

/* An optional operand, or workspace that a query was not lent, stays NULL. */
static inline void *gpu_advance(const void *values, int64_t count, int64_t value_bytes) {
    return values ? (char *)values + count * value_bytes : NULL;
}

/* Adds an aligned piece to the workspace that the call wants. It gives the piece's address, which
 * is of use only if gpu_has_workspace holds after the last piece. */
void *gpu_want_workspace(kbit_call *call, int64_t bytes);
bool gpu_has_workspace(const kbit_call *call);

/* A product by the tuned kernel, if the call's tier allows one, or else by the portable one. */
kbit_status gpu_multiply(gpu_device *device, const matmul_params *params, kbit_call *call);
kbit_status gpu_multiply_int8(gpu_device *device, const int8_product_params *params,
                              kbit_call *call);

/* A product that is not grouped, with int8 activations. The second is only for those that the first
 * accepts. It declines without workspace, and a low-rank term that it cannot add. */
bool gpu_would_round(gpu_device *device, const matmul_params *product, const kbit_call *call);
kbit_status gpu_multiply_rounded(gpu_device *device, const matmul_params *product, kbit_call *call);

/* Declines a call, so that the core runs its parts one by one. */
kbit_status gpu_leave_to_core(const gpu_device *device, const char *what);

codebook_params gpu_codebook_params(const void *codebook_state);
weight_params gpu_weight_params(const kbit_weight4 *weight, int64_t row_length);

#endif
