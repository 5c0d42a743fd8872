#include "backends/xpu/loader.h"

#include <stdio.h>
#include <string.h>

xpu_name xpu_result_name(ze_result_t result) {
#define NAMED(name)                                                                                \
    { ZE_RESULT_ERROR_##name, #name }
    static const struct {
        ze_result_t result;
        const char *name;
    } names[] = {
        NAMED(DEVICE_LOST),
        NAMED(OUT_OF_HOST_MEMORY),
        NAMED(OUT_OF_DEVICE_MEMORY),
        NAMED(MODULE_BUILD_FAILURE),
        NAMED(MODULE_LINK_FAILURE),
        NAMED(DEVICE_REQUIRES_RESET),
        NAMED(DEVICE_IN_LOW_POWER_STATE),
        NAMED(INSUFFICIENT_PERMISSIONS),
        NAMED(NOT_AVAILABLE),
        NAMED(DEPENDENCY_UNAVAILABLE),
        NAMED(UNINITIALIZED),
        NAMED(UNSUPPORTED_VERSION),
        NAMED(UNSUPPORTED_FEATURE),
        NAMED(INVALID_ARGUMENT),
        NAMED(INVALID_NULL_HANDLE),
        NAMED(HANDLE_OBJECT_IN_USE),
        NAMED(INVALID_NULL_POINTER),
        NAMED(INVALID_SIZE),
        NAMED(UNSUPPORTED_SIZE),
        NAMED(UNSUPPORTED_ALIGNMENT),
        NAMED(INVALID_SYNCHRONIZATION_OBJECT),
        NAMED(INVALID_ENUMERATION),
        NAMED(UNSUPPORTED_ENUMERATION),
        NAMED(INVALID_NATIVE_BINARY),
        NAMED(INVALID_KERNEL_NAME),
        NAMED(INVALID_GROUP_SIZE_DIMENSION),
        NAMED(INVALID_GLOBAL_WIDTH_DIMENSION),
        NAMED(INVALID_KERNEL_ARGUMENT_INDEX),
        NAMED(INVALID_KERNEL_ARGUMENT_SIZE),
        NAMED(INVALID_KERNEL_ATTRIBUTE_VALUE),
        NAMED(INVALID_MODULE_UNLINKED),
        NAMED(INVALID_COMMAND_LIST_TYPE),
        NAMED(OVERLAPPING_REGIONS),
        NAMED(UNKNOWN),
    };
    xpu_name name;
    snprintf(name.text, sizeof name.text, "Level Zero result 0x%x", (unsigned)result);
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (names[i].result == result)
            snprintf(name.text, sizeof name.text, "ZE_RESULT_ERROR_%s", names[i].name);
    return name;
}

static bool resolve(void *library, const char *name, void *slot) {
    void *function = xpu_find_symbol(library, name);
    memcpy(slot, &function, sizeof function);
    return function != NULL;
}

/* The name of a function that is missing, or NULL. */
static const char *resolve_all(void *library, xpu_loader *ze) {
    resolve(library, "zeInitDrivers", &ze->InitDrivers);
    resolve(library, "zeDevicePciGetPropertiesExt", &ze->DevicePciGetPropertiesExt);
#define RESOLVE(name)                                                                              \
    if (!resolve(library, "ze" #name, &ze->name))                                                  \
        return "ze" #name;
    XPU_FUNCTIONS(RESOLVE)
    return NULL;
}

/* zeInitDrivers, of Level Zero 1.10, does not depend on which kinds of driver another library has
 * asked for. Older drivers start only with zeInit. */
static ze_result_t start_drivers(const xpu_loader *ze, ze_driver_handle_t *drivers,
                                 uint32_t *count) {
    enum { INIT_DRIVER_TYPE_DESC = 0x20021, DRIVER_TYPE_GPU = 1 };
    struct {
        uint32_t stype;
        const void *next;
        uint32_t flags;
    } gpus = {INIT_DRIVER_TYPE_DESC, NULL, DRIVER_TYPE_GPU};
    *count = 0;
    const bool is_new =
        ze->InitDrivers && ze->InitDrivers(count, NULL, &gpus) == ZE_RESULT_SUCCESS && *count;
    if (!is_new) {
        /* After a failed zeInit, any other call can crash an old loader. */
        ZE_TRY(ze->Init(ZE_INIT_FLAG_GPU_ONLY));
        *count = 0;
        ZE_TRY(ze->DriverGet(count, NULL));
    }
    *count = *count < XPU_MOST_DRIVERS ? *count : XPU_MOST_DRIVERS;
    return is_new ? ze->InitDrivers(count, drivers, &gpus) : ze->DriverGet(count, drivers);
}

kbit_status xpu_open_loader(const kbit_host *host, xpu_loader *ze,
                            ze_driver_handle_t drivers[XPU_MOST_DRIVERS], uint32_t *count) {
    const char *problem = NULL;
    void *library = xpu_open_library(XPU_LOADER_FILE, &problem);
    const char *missing = library ? resolve_all(library, ze) : NULL;
    if (!library || missing)
        host->set_remedy(host, "with an Intel GPU, install the Level Zero loader (libze1 on Debian "
                               "and Ubuntu, oneapi-level-zero on Fedora)");
    if (!library)
        return host->fail(KBIT_ERROR_NO_DEVICE, "no Level Zero loader: %s", problem);
    if (missing)
        return host->fail(KBIT_ERROR_NO_DEVICE, "the Level Zero loader lacks %s", missing);
    const ze_result_t result = start_drivers(ze, drivers, count);
    return result == ZE_RESULT_SUCCESS ? KBIT_OK : xpu_explain_absence(host, result);
}
