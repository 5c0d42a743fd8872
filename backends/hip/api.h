/* The part of the HIP runtime that the plugin uses, declared here so that one build serves every
 * version and needs no ROCm headers. */
#ifndef KBIT_HIP_API_H
#define KBIT_HIP_API_H

#include <stdbool.h>

#include "kbit/plugin.h"

typedef int hip_error;

enum {
    HIP_SUCCESS = 0,
    HIP_ERROR_INVALID_VALUE = 1,
    HIP_ERROR_OUT_OF_MEMORY = 2,
    HIP_ERROR_INVALID_DEVICE = 101,
    HIP_ERROR_NOT_SUPPORTED = 801,
    HIP_ERROR_CAPTURE_IMPLICIT = 906,

    HIP_COPY_BY_ADDRESS = 4,
    HIP_HOST_PORTABLE = 1,
    HIP_HOST_MAPPED = 2,
    HIP_ATTACH_GLOBAL = 1,
    HIP_STREAM_NON_BLOCKING = 1,
    HIP_CAPTURE_THREAD_LOCAL = 1,
    HIP_CPU_DEVICE = -1,
};

/* The keys of hipModuleLaunchKernel's last argument. */
#define HIP_LAUNCH_BUFFER ((void *)1)
#define HIP_LAUNCH_BUFFER_SIZE ((void *)2)
#define HIP_LAUNCH_END ((void *)3)

/* As hipRuntimeGetVersion counts. */
#define HIP_VERSION_OF(major, minor) (10000000 * (major) + 100000 * (minor))
#define HIP_MAJOR(version) ((version) / HIP_VERSION_OF(1, 0))
#define HIP_MINOR(version) ((version) / HIP_VERSION_OF(0, 1) % 100)

#define HIP_FUNCTIONS(X)                                                                           \
    X(hip_error, hipRuntimeGetVersion, int *version)                                               \
    X(const char *, hipGetErrorName, hip_error error)                                              \
    X(hip_error, hipGetLastError, void)                                                            \
    X(hip_error, hipInit, unsigned flags)                                                          \
    X(hip_error, hipGetDeviceCount, int *count)                                                    \
    X(hip_error, hipGetDevice, int *ordinal)                                                       \
    X(hip_error, hipSetDevice, int ordinal)                                                        \
    X(hip_error, hipDeviceGetPCIBusId, char *text, int size, int ordinal)                          \
    X(hip_error, hipMemGetInfo, size_t *available, size_t *total)                                  \
    X(hip_error, hipModuleLoadData, void **module, const void *image)                              \
    X(hip_error, hipModuleUnload, void *module)                                                    \
    X(hip_error, hipModuleGetFunction, void **function, void *module, const char *name)            \
    X(hip_error, hipModuleLaunchKernel, void *function, unsigned groups_x, unsigned groups_y,      \
      unsigned groups_z, unsigned threads_x, unsigned threads_y, unsigned threads_z,               \
      unsigned shared_bytes, void *stream, void **arguments, void **extra)                         \
    X(hip_error, hipMalloc, void **pointer, size_t bytes)                                          \
    X(hip_error, hipHostMalloc, void **pointer, size_t bytes, unsigned flags)                      \
    X(hip_error, hipMallocManaged, void **pointer, size_t bytes, unsigned flags)                   \
    X(hip_error, hipFree, void *pointer)                                                           \
    X(hip_error, hipHostFree, void *pointer)                                                       \
    X(hip_error, hipPointerGetAttributes, void *attributes, const void *pointer)                   \
    X(hip_error, hipMemcpyAsync, void *dst, const void *src, size_t bytes, int kind, void *stream) \
    X(hip_error, hipMemsetAsync, void *dst, int value, size_t bytes, void *stream)                 \
    X(hip_error, hipMemPrefetchAsync, const void *pointer, size_t bytes, int to, void *stream)     \
    X(hip_error, hipStreamCreateWithFlags, void **stream, unsigned flags)                          \
    X(hip_error, hipStreamDestroy, void *stream)                                                   \
    X(hip_error, hipStreamSynchronize, void *stream)                                               \
    X(hip_error, hipStreamWaitEvent, void *stream, void *event, unsigned flags)                    \
    X(hip_error, hipStreamIsCapturing, void *stream, int *status)                                  \
    X(hip_error, hipStreamBeginCapture, void *stream, int mode)                                    \
    X(hip_error, hipStreamEndCapture, void *stream, void **graph)                                  \
    X(hip_error, hipEventCreate, void **event)                                                     \
    X(hip_error, hipEventDestroy, void *event)                                                     \
    X(hip_error, hipEventRecord, void *event, void *stream)                                        \
    X(hip_error, hipEventSynchronize, void *event)                                                 \
    X(hip_error, hipEventElapsedTime, float *milliseconds, void *start, void *end)                 \
    X(hip_error, hipGraphInstantiate, void **executable, void *graph, void **failed_node,          \
      char *log, size_t log_size)                                                                  \
    X(hip_error, hipGraphDestroy, void *graph)                                                     \
    X(hip_error, hipGraphLaunch, void *executable, void *stream)                                   \
    X(hip_error, hipGraphExecDestroy, void *executable)

enum { HIP_NAME_SIZE = 256, HIP_PATH_SIZE = 1024 };

typedef struct {
#define HIP_SLOT(result, name, ...) result (*(name))(__VA_ARGS__);
    HIP_FUNCTIONS(HIP_SLOT)
#undef HIP_SLOT
    hip_error (*get_properties)(void *properties, int ordinal);
    const struct hip_property_layout *layout;
    int version;
    char path[HIP_PATH_SIZE];
} hip_api;

/* Finds the runtime and every function. A failure says why, and sets the remedy. */
kbit_status hip_api_open(const kbit_host *host, hip_api *api);

/* Clears the thread's last error, which the application would take for its own, and returns it. */
hip_error hip_forget(const hip_api *api, hip_error error);

typedef struct {
    char name[HIP_NAME_SIZE];
    char chip[HIP_NAME_SIZE]; /* without the features in "gfx90a:sramecc+:xnack-" */
    uint64_t memory_bytes;
    int32_t wave_size, compute_units, cache_bytes, integrated;
} hip_properties;

hip_error hip_read_properties(const hip_api *api, int ordinal, hip_properties *properties);

typedef enum { HIP_PLACE_UNKNOWN, HIP_PLACE_HOST, HIP_PLACE_DEVICE, HIP_PLACE_PAGED } hip_place;

/* Where the runtime has that address; for HIP_PLACE_DEVICE, also on which device. */
hip_place hip_locate(const hip_api *api, const void *pointer, int *ordinal);

#endif
