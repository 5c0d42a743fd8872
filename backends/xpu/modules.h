/* The embedded SPIR-V. The driver compiles a module when an op first needs it. */
#ifndef KBIT_XPU_MODULES_H
#define KBIT_XPU_MODULES_H

#include <pthread.h>
#include <stdatomic.h>

#include "backends/gpu/gpu.h"
#include "backends/xpu/loader.h"
#include "backends/xpu/xmx.h"

typedef struct xpu_device xpu_device;

typedef enum {
    XPU_MODULE_CODEC,
    XPU_MODULE_MATMUL,
    XPU_MODULE_INT8,
    XPU_MODULE_OPTIMIZER,
    XPU_MODULE_XMX,
    XPU_MODULE_COUNT
} xpu_module_id;

/* These continue gpu_kernel. */
#define XPU_KERNEL_CONSTANT(name, type) XPU_KERNEL_##name,
enum {
    XPU_LAST_PORTABLE_KERNEL = GPU_KERNEL_COUNT - 1,
    XMX_KERNELS(XPU_KERNEL_CONSTANT) XPU_KERNEL_COUNT
};
#undef XPU_KERNEL_CONSTANT

typedef struct {
    pthread_mutex_t lock;
    atomic_bool ready;
    ze_result_t failure; /* of a build that is not worth repeating */
    ze_module_handle_t handle;
} xpu_module;

typedef struct {
    pthread_mutex_t lock; /* the handle holds the arguments of the next launch */
    ze_kernel_handle_t handle;
} xpu_kernel;

void xpu_modules_init(xpu_device *device);
void xpu_modules_destroy(xpu_device *device);

/* Builds the module if need be. If the driver cannot, it warns once with the build log, and returns
 * KBIT_ERROR_UNSUPPORTED so that another kernel or backend serves. */
kbit_status xpu_need_module(xpu_device *device, xpu_module_id id);

/* Enqueues a kernel of a module that is built. */
kbit_status xpu_launch(xpu_device *device, int kernel, uint32_t groups, const void *params,
                       size_t params_size, kbit_stream stream);

#endif
