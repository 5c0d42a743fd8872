/* Starting kernels, in the right context. */
#include "backends/cuda/device.h"

/* Contexts are switched rather than devices: restoring the default device of a thread that has not
 * used CUDA would create a context there. */
CUcontext cuda_enter(const cuda_device *device) {
    CUcontext previous = NULL;
    device->driver.get_context(&previous);
    if (previous != device->context)
        device->driver.set_context(device->context);
    return previous;
}

void cuda_leave(const cuda_device *device, CUcontext previous) {
    if (previous != device->context)
        device->driver.set_context(previous);
}

kbit_status cuda_check(const cuda_device *device, cudaError_t error, const char *action) {
    if (error == cudaSuccess)
        return KBIT_OK;
    return device->gpu.host->fail(error == cudaErrorMemoryAllocation ? KBIT_ERROR_MEMORY
                                                                     : KBIT_ERROR_DEVICE,
                                  "cuda:%d: cannot %s: %s (%s)", device->ordinal, action,
                                  cudaGetErrorString(error), cudaGetErrorName(error));
}

enum { MOST_ATTRIBUTES = 2 };

static cudaLaunchConfig_t configure(const cuda_grid *grid, cudaLaunchAttribute *attributes) {
    cudaLaunchConfig_t config = {
        .gridDim = {grid->blocks, 1, 1},
        .blockDim = {grid->threads, 1, 1},
        .dynamicSmemBytes = grid->shared_bytes,
        .attrs = attributes,
    };
    if (grid->cluster > 1)
        attributes[config.numAttrs++] = (cudaLaunchAttribute){
            .id = cudaLaunchAttributeClusterDimension, .val.clusterDim = {grid->cluster, 1, 1}};
    return config;
}

kbit_status cuda_launch(const cuda_device *device, const cuda_grid *grid, const void *params,
                        kbit_stream stream) {
    cudaLaunchAttribute attributes[MOST_ATTRIBUTES];
    cudaLaunchConfig_t config = configure(grid, attributes);
    config.stream = cuda_stream(device, stream);
    if (device->overlaps_kernels)
        attributes[config.numAttrs++] =
            (cudaLaunchAttribute){.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                  .val.programmaticStreamSerializationAllowed = 1};
    void *arguments[] = {(void *)params};
    CUcontext previous = cuda_enter(device);
    const cudaError_t error = cudaLaunchKernelExC(&config, grid->function, arguments);
    cuda_leave(device, previous);
    return cuda_check(device, error, "launch a kernel");
}

int cuda_resident_clusters(const cuda_grid *grid) {
    cudaLaunchAttribute attributes[MOST_ATTRIBUTES];
    const cudaLaunchConfig_t config = configure(grid, attributes);
    int clusters = 0;
    if (cudaOccupancyMaxActiveClusters(&clusters, grid->function, &config) != cudaSuccess)
        return 0;
    return clusters;
}

kbit_status cuda_load_kernel(const cuda_device *device, const void *function, int shared_bytes) {
    struct cudaFuncAttributes attributes;
    cudaError_t error = cudaFuncGetAttributes(&attributes, function);
    if (error == cudaSuccess && shared_bytes)
        error = cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                     shared_bytes);
    return cuda_check(device, error, "load a kernel");
}
