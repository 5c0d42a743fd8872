/* The part of a GPU plugin that no vendor owns: it implements the op table by planning launches of
 * the portable kernels. A backend embeds a gpu_device first in its own device, starts kernels, and
 * may offer tuned ones. */
#ifndef KBIT_GPU_GPU_H
#define KBIT_GPU_GPU_H

#include "kbit/plugin.h"

#include "backends/gpu/kernel_list.h"
#include "backends/gpu/params.h"

KBIT_BEGIN_DECLS

#define GPU_KERNEL_CONSTANT(name, type) GPU_KERNEL_##name,
typedef enum { GPU_KERNELS(GPU_KERNEL_CONSTANT) GPU_KERNEL_COUNT } gpu_kernel;
#undef GPU_KERNEL_CONSTANT

typedef struct gpu_device gpu_device;

typedef struct {
    /* Enqueues `groups` groups of GPU_GROUP threads. */
    kbit_status (*launch)(gpu_device *device, gpu_kernel kernel, uint32_t groups,
                          const void *params, size_t params_size, kbit_stream stream);
    /* Optional tuned kernels, asked only above tier 0. They set call->kernel, and launch unless it
     * is a query; or they return gpu_decline, and the portable kernel runs. */
    kbit_status (*matmul4)(gpu_device *device, const matmul_params *params, kbit_call *call);
    kbit_status (*int8_product)(gpu_device *device, const int8_product_params *params,
                                kbit_call *call);
    /* These two have no portable kernel: if they decline, the core runs the parts one by one. */
    kbit_status (*matmul4_low_rank)(gpu_device *device, const matmul_params *params,
                                    kbit_call *call);
    kbit_status (*matmul4_multi)(gpu_device *device, const matmul_params *products, int count,
                                 kbit_call *call);
    uint32_t matmul4_traits; /* matmul4 is asked only about weights within these */
    /* Optional, for KBIT_EXEC_INT8_ACTIVATIONS: whether int8_product is so much faster that it
     * pays to round both operands, a tuned kernel that rounds them, and whether int8_product takes
     * a low-rank term. */
    bool (*gains_from_rounding)(gpu_device *device, const matmul_params *params,
                                const kbit_call *call);
    kbit_status (*round_lines)(gpu_device *device, const rounding_params *params, kbit_call *call);
    bool int8_adds_term;
    /* For the codebooks' tables. */
    const kbit_runtime_table *runtime;
} gpu_backend;

struct gpu_device {
    const gpu_backend *backend;
    const kbit_host *host;
    int compute_units;
    void *nesting_codebook; /* the state of the signed dynamic codebook, for quantize4 */
};

/* A backend calls these last in `prepare`, and first when it destroys a device. */
kbit_status gpu_prepare(gpu_device *device);
void gpu_release(gpu_device *device);

/* These fill the slots of kbit_plugin. */
extern const kbit_op_table gpu_ops;
kbit_status gpu_codebook_create(void *device, const kbit_codebook *codebook, void **state);
void gpu_codebook_destroy(void *device, void *state);

/* Logs why a tuned kernel gives way, and returns KBIT_ERROR_UNSUPPORTED. */
kbit_status gpu_decline(const gpu_device *device, const char *kernel, const char *reason);

/* Whether a product is large enough for int8 to pay, on a GPU where that has not been measured. */
static inline bool gpu_outweighs_rounding(const matmul_params *product) {
    return product->m >= 1024 && product->width >= 1024 && product->k >= 512;
}

static inline int64_t gpu_divide_up(int64_t a, int64_t b) {
    return a / b + (a % b != 0);
}

static inline int64_t gpu_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t gpu_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline bool gpu_is_aligned(const void *pointer, size_t bytes) {
    return (uintptr_t)pointer % bytes == 0;
}

KBIT_END_DECLS

#endif
