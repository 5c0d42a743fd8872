/* Makes the cuda plugin quick enough for racecheck, which takes minutes on a product that fills a
 * GPU. On a GPU that seems small, small products reach the same kernels. */
#include <cuda_runtime_api.h>

#include "backends/gpu/self_test.h"

enum { MULTIPROCESSORS = 8 };

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
__typeof__(cudaDeviceGetAttribute) __real_cudaDeviceGetAttribute, __wrap_cudaDeviceGetAttribute;
__typeof__(gpu_self_test) __wrap_gpu_self_test;

cudaError_t __wrap_cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
    const cudaError_t error = __real_cudaDeviceGetAttribute(value, which, device);
    if (which == cudaDevAttrMultiProcessorCount && *value > MULTIPROCESSORS)
        *value = MULTIPROCESSORS;
    return error;
}

/* Each process would repeat it, and the check runs those kernels anyway. */
kbit_status __wrap_gpu_self_test(gpu_device *device, const char *device_name,
                                 const gpu_family *family, bool *usable) {
    (void)device, (void)device_name, (void)family;
    *usable = true;
    return KBIT_OK;
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
