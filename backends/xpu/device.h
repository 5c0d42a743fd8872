/* One Intel device, and what the files of this plugin share. */
#ifndef KBIT_XPU_DEVICE_H
#define KBIT_XPU_DEVICE_H

#include <pthread.h>

#include "backends/gpu/gpu.h"
#include "backends/xpu/loader.h"
#include "backends/xpu/marks.h"
#include "backends/xpu/modules.h"

enum { XPU_TIER_PORTABLE, XPU_TIER_XMX };

typedef struct xpu_stream xpu_stream;

typedef enum { XMX_4BIT, XMX_INT8, XMX_FAMILIES } xmx_family;
typedef enum { XMX_UNTRIED, XMX_USABLE, XMX_OFF } xmx_verdict;

struct xpu_device {
    gpu_device gpu;
    const xpu_loader *ze;
    ze_driver_handle_t driver;
    ze_device_handle_t handle;
    char id[16], bus_id[16];
    const char *arch;
    ze_device_properties_t properties; /* with timerResolution in ticks per second */
    uint64_t memory_total, cache_bytes;
    uint32_t compute_ordinal;
    bool is_narrow; /* 32-byte registers, and XMX in sub-groups of 8 */
    bool has_xmx, has_shared_memory, has_in_order_lists;

    ze_context_handle_t context; /* from `adopt` or `prepare` on */
    bool owns_context;
    xpu_marks marks;
    xpu_module modules[XPU_MODULE_COUNT];
    xpu_kernel kernels[XPU_KERNEL_COUNT];

    pthread_mutex_t streams_lock;
    xpu_stream *streams; /* all of them */
    xpu_stream *default_stream;

    pthread_mutex_t trial_lock;
    _Atomic xmx_verdict xmx[XMX_FAMILIES];
};

/* KBIT_OK, or a failure that says what was being done. */
kbit_status xpu_check(const xpu_device *device, ze_result_t result, const char *action);

/* properties.c: fills in the first part of the struct, given `ze`, `driver` and `handle`. If the
 * kernels cannot run there, it sets *lack to the reason. */
ze_result_t xpu_read_properties(xpu_device *device, const char **lack);

/* runtime.c */
extern const kbit_runtime_table xpu_runtime;

/* plan_xmx.c: the tuned hooks of gpu_backend. */
kbit_status xpu_matmul4(gpu_device *gpu, const matmul_params *product, kbit_call *call);
bool xpu_gains_from_rounding(gpu_device *gpu, const matmul_params *product, const kbit_call *call);
kbit_status xpu_int8_product(gpu_device *gpu, const int8_product_params *product, kbit_call *call);

#endif
