/* The driver, its devices and contexts. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/backends/xpu/standin.h"

static struct _ze_device_handle_t models[] = {
    {"dg2", 0x56a0, 8, false},
    {"pvc", 0x0bd5, 16, false},
    {"mtl", 0x7d55, 8, true},
    {"lnl", 0x64a0, 16, true},
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

int standin_lock(void) {
    return pthread_mutex_lock(&lock);
}

void standin_unlock(const int *held) {
    pthread_mutex_unlock(&lock);
}

bool has_fault(const char *name) {
    const char *fault = getenv("STANDIN_FAULT");
    return fault && strcmp(fault, name) == 0;
}

void broken(const char *rule) {
    fprintf(stderr, "stand-in: %s\n", rule);
    abort();
}

void *zeroed(size_t bytes) {
    void *memory = calloc(1, bytes);
    require(memory, "the host has memory");
    return memory;
}

static ze_result_t init(ze_init_flags_t flags) {
    if (has_fault("permission"))
        return ZE_RESULT_ERROR_INSUFFICIENT_PERMISSIONS;
    return has_fault("init") ? ZE_RESULT_ERROR_UNINITIALIZED : ZE_RESULT_SUCCESS;
}

static ze_result_t get_drivers(uint32_t *count, ze_driver_handle_t *drivers) {
    if (drivers && *count)
        drivers[0] = (ze_driver_handle_t)&lock;
    *count = 1;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_version(ze_driver_handle_t driver, ze_api_version_t *version) {
    *version = getenv("STANDIN_IN_ORDER") ? ZE_MAKE_VERSION(1, 7) : ZE_API_VERSION_1_3;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_devices(ze_driver_handle_t driver, uint32_t *count,
                               ze_device_handle_t *devices) {
    const char *names = getenv("STANDIN_DEVICES");
    uint32_t found = 0;
    for (size_t i = 0; i < sizeof models / sizeof *models; i++) {
        if (!strstr(names ? names : "pvc", models[i].name) || (*count && found == *count))
            continue;
        if (devices && *count)
            devices[found] = &models[i];
        found++;
    }
    *count = found;
    return has_fault("list") ? ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE : ZE_RESULT_SUCCESS;
}

static ze_result_t get_status(ze_device_handle_t device) {
    return has_fault("lost") ? ZE_RESULT_ERROR_DEVICE_LOST : ZE_RESULT_SUCCESS;
}

static ze_result_t get_properties(ze_device_handle_t device, ze_device_properties_t *properties) {
    properties->type = ZE_DEVICE_TYPE_GPU;
    properties->vendorId = 0x8086;
    properties->deviceId = device->pci_id;
    properties->flags = device->integrated ? ZE_DEVICE_PROPERTY_FLAG_INTEGRATED : 0;
    properties->maxMemAllocSize = LARGEST_PLAIN_ALLOCATION;
    properties->numSlices = 1;
    properties->numSubslicesPerSlice = 2;
    properties->timerResolution = properties->stype == ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2
                                      ? TICKS_PER_SECOND
                                      : 1000000000 / TICKS_PER_SECOND;
    properties->timestampValidBits = TIMESTAMP_BITS;
    snprintf(properties->name, sizeof properties->name, "Stand-in %s", device->name);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_compute(ze_device_handle_t device, ze_device_compute_properties_t *compute) {
    compute->maxTotalGroupSize = 1024;
    compute->numSubGroupSizes = 0;
    for (uint32_t size = device->smallest_sub_group; size <= 32; size *= 2)
        compute->subGroupSizes[compute->numSubGroupSizes++] = size;
    return ZE_RESULT_SUCCESS;
}

/* The first group only copies, so that ordinal 0 cannot be assumed. */
static ze_result_t get_queues(ze_device_handle_t device, uint32_t *count,
                              ze_command_queue_group_properties_t *groups) {
    if (groups && *count >= 2) {
        groups[0].flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY;
        groups[1].flags = groups[0].flags | ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE;
    }
    *count = 2;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_memory(ze_device_handle_t device, uint32_t *count,
                              ze_device_memory_properties_t *memories) {
    if (memories && *count)
        memories[0].totalSize = DEVICE_MEMORY;
    *count = 1;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_access(ze_device_handle_t device,
                              ze_device_memory_access_properties_t *access) {
    access->sharedSingleDeviceAllocCapabilities = ZE_MEMORY_ACCESS_CAP_FLAG_RW;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_caches(ze_device_handle_t device, uint32_t *count,
                              ze_device_cache_properties_t *caches) {
    if (caches && *count)
        caches[0].cacheSize = 16 << 20;
    *count = 1;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_pci(ze_device_handle_t device, ze_pci_ext_properties_t *pci) {
    pci->address = (ze_pci_address_ext_t){.bus = 3 + (uint32_t)(device - models)};
    return ZE_RESULT_SUCCESS;
}

static ze_result_t create_context(ze_driver_handle_t driver, const ze_context_desc_t *description,
                                  ze_context_handle_t *context) {
    *context = zeroed(sizeof **context);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t destroy_context(ze_context_handle_t context) {
    require(context->children == 0, "a context outlives what was made in it");
    free(context);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t init_drivers(uint32_t *count, ze_driver_handle_t *drivers, void *description) {
    return init(0) == ZE_RESULT_SUCCESS ? get_drivers(count, drivers) : init(0);
}

/* From 1.10 on the table has a second slot, which these headers may not know. */
ze_result_t zeGetGlobalProcAddrTable(ze_api_version_t version, ze_global_dditable_t *table) {
    const struct {
        ze_pfnInit_t init;
        __typeof__(init_drivers) *init_drivers;
    } slots = {init, init_drivers};
    const bool is_new = version >= ZE_MAKE_VERSION(1, 10) && getenv("STANDIN_IN_ORDER");
    memcpy(table, &slots, is_new ? sizeof slots : sizeof slots.init);
    return ZE_RESULT_SUCCESS;
}

EXPORT_TABLE(Driver, driver, .pfnGet = get_drivers, .pfnGetApiVersion = get_version)
EXPORT_TABLE(Device, device, .pfnGet = get_devices, .pfnGetStatus = get_status,
             .pfnGetProperties = get_properties, .pfnGetComputeProperties = get_compute,
             .pfnGetCommandQueueGroupProperties = get_queues, .pfnGetMemoryProperties = get_memory,
             .pfnGetMemoryAccessProperties = get_access, .pfnGetCacheProperties = get_caches,
             .pfnPciGetPropertiesExt = get_pci)
EXPORT_TABLE(Context, context, .pfnCreate = create_context, .pfnDestroy = destroy_context)
