/* The Level Zero loader, opened at run time so that its absence can be explained. */
#ifndef KBIT_XPU_LOADER_H
#define KBIT_XPU_LOADER_H

#include <level_zero/ze_api.h>
#include <stdbool.h>

#include "kbit/plugin.h"

/* clang-format off */
#define XPU_FUNCTIONS(X)                                                                           \
    X(Init) X(DriverGet) X(DriverGetApiVersion)                                                    \
    X(DeviceGet) X(DeviceGetStatus) X(DeviceGetProperties) X(DeviceGetComputeProperties)           \
    X(DeviceGetMemoryProperties) X(DeviceGetMemoryAccessProperties) X(DeviceGetCacheProperties)    \
    X(DeviceGetCommandQueueGroupProperties)                                                        \
    X(ContextCreate) X(ContextDestroy)                                                             \
    X(MemAllocDevice) X(MemAllocHost) X(MemAllocShared) X(MemFree) X(MemGetAllocProperties)        \
    X(CommandListCreate) X(CommandListCreateImmediate) X(CommandListDestroy) X(CommandListClose)   \
    X(CommandListReset) X(CommandListAppendBarrier) X(CommandListAppendWaitOnEvents)               \
    X(CommandListAppendMemoryCopy) X(CommandListAppendMemoryFill)                                  \
    X(CommandListAppendMemoryPrefetch) X(CommandListAppendLaunchKernel)                            \
    X(CommandListAppendWriteGlobalTimestamp) X(CommandQueueExecuteCommandLists)                    \
    X(FenceCreate) X(FenceDestroy) X(FenceQueryStatus) X(FenceHostSynchronize) X(FenceReset)       \
    X(EventPoolCreate) X(EventPoolDestroy) X(EventCreate) X(EventDestroy) X(EventQueryStatus)      \
    X(EventHostSynchronize) X(EventHostReset)                                                      \
    X(ModuleCreate) X(ModuleDestroy) X(ModuleBuildLogGetString) X(ModuleBuildLogDestroy)           \
    X(KernelCreate) X(KernelDestroy) X(KernelSetGroupSize) X(KernelSetIndirectAccess)              \
    X(KernelSetArgumentValue)
/* clang-format on */

#define XPU_FUNCTION_SLOT(name) __typeof__(ze##name) *(name);
typedef struct {
    XPU_FUNCTIONS(XPU_FUNCTION_SLOT)
    /* Old loaders lack these. */
    XPU_FUNCTION_SLOT(DevicePciGetPropertiesExt)
    ze_result_t (*InitDrivers)(uint32_t *count, ze_driver_handle_t *drivers, void *description);
} xpu_loader;
#undef XPU_FUNCTION_SLOT

enum { XPU_MOST_DRIVERS = 16, XPU_VENDOR_INTEL = 0x8086 };

/* Returns from a function whose result is the driver's. */
#define ZE_TRY(call)                                                                               \
    do {                                                                                           \
        const ze_result_t tried = (call);                                                          \
        if (tried != ZE_RESULT_SUCCESS)                                                            \
            return tried;                                                                          \
    } while (0)

/* Opens the loader and lists the GPU drivers that start. A failure comes with its remedy. */
kbit_status xpu_open_loader(const kbit_host *host, xpu_loader *ze,
                            ze_driver_handle_t drivers[XPU_MOST_DRIVERS], uint32_t *count);

/* Returned by value, so that `xpu_result_name(...).text` can be an argument. */
typedef struct {
    char text[64];
} xpu_name;
xpu_name xpu_result_name(ze_result_t result);

/* system_linux.c */
#define XPU_LOADER_FILE "libze_loader.so.1"

/* The copy that the process already has, if any. NULL with *problem set on failure. */
void *xpu_open_library(const char *name, const char **problem);
void *xpu_find_symbol(void *library, const char *name);

/* Fails with why there is no device, and its remedy. `result` is what starting the drivers gave. */
kbit_status xpu_explain_absence(const kbit_host *host, ze_result_t result);

#endif
