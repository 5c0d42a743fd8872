/* One AMD device, and what the files of this plugin share. */
#ifndef KBIT_HIP_DEVICE_H
#define KBIT_HIP_DEVICE_H

#include <stdatomic.h>

#include "backends/gpu/gpu.h"
#include "backends/hip/api.h"
#include "backends/hip/code_object.h"
#include "backends/hip/tuned.h"

enum { HIP_TIER_PORTABLE, HIP_TIER_DOT, HIP_TIER_MATRIX, HIP_TIER_COUNT };

/* They continue gpu_kernel. */
#define HIP_KERNEL_CONSTANT(name, type) HIP_KERNEL_##name,
enum {
    HIP_LAST_PORTABLE_KERNEL = GPU_KERNEL_COUNT - 1,
    HIP_DOT_KERNELS(HIP_KERNEL_CONSTANT) HIP_MATRIX_KERNELS(HIP_KERNEL_CONSTANT) HIP_KERNEL_COUNT
};
#undef HIP_KERNEL_CONSTANT

typedef struct {
    gpu_device gpu;
    const hip_api *api;
    int ordinal;
    hip_properties properties;
    bool unified;
    char id[16], bus_id[32];
    char real_chip[32];          /* whatever the runtime is told to claim; "" if unknown */
    const hip_code_object *code; /* NULL if none fits */
    void *image;                 /* some runtimes read it for as long as the module lives */
    void *module;
    bool load_failed;
    void *functions[HIP_KERNEL_COUNT];
    bool passed_self_test[HIP_TIER_COUNT];
    atomic_bool prepared;
} hip_device;

extern const kbit_runtime_table hip_runtime;

/* KBIT_OK, or a failure that says what was being done. */
kbit_status hip_check(const hip_device *device, hip_error error, const char *action);

/* Makes the device current, and gives what hip_leave needs to restore the caller's. */
int hip_enter(const hip_device *device);
void hip_leave(const hip_device *device, int previous);

/* Reads the device's properties and chooses its code object. */
kbit_status hip_describe(hip_device *device);

/* Loads the code object, unless that is done. A failure gives the reason, and sets the remedy if
 * `starting`; otherwise the message includes it. */
kbit_status hip_load_code(hip_device *device, bool starting);
void hip_unload_code(hip_device *device);

/* Whether no code object fits, or one has already failed to load. */
bool hip_is_unsupported(const hip_device *device);

/* Enqueues `groups` groups of a kernel whose one parameter is *params. */
kbit_status hip_launch(const hip_device *device, int kernel, uint32_t groups, const void *params,
                       size_t params_size, kbit_stream stream);

/* The tuned kernels: their self-test, and the hooks of gpu_backend. */
kbit_status tuned_prepare(hip_device *device);
kbit_status tuned_matmul4(gpu_device *device, const matmul_params *product, kbit_call *call);
kbit_status tuned_int8(gpu_device *device, const int8_product_params *product, kbit_call *call);
bool tuned_gains_from_rounding(gpu_device *device, const matmul_params *product,
                               const kbit_call *call);

#endif
