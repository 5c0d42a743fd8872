/* What a device is, from its driver. */
#include <stdio.h>

#include "backends/xpu/device.h"

enum { MOST_ENTRIES = 16, PORTABLE_SUB_GROUP = 16, NARROW_SUB_GROUP = 8 };

/* By PCI device id; the first match counts. The names are those of Intel's compiler. */
static const struct {
    uint16_t id, mask;
    bool has_xmx;
    const char *arch;
} chips[] = {
    {0x9a00, 0xff00, false, "tgllp"}, {0x4c00, 0xff00, false, "rkl"},
    {0x4600, 0xff00, false, "adl"},   {0xa700, 0xff00, false, "rpl"},
    {0x4900, 0xfff0, false, "dg1"},   {0x5600, 0xff00, true, "dg2"},
    {0x0bd4, 0xffff, false, "pvc"},   {0x0b00, 0xff00, true, "pvc"},
    {0x7d51, 0xff7f, true, "arl"},    {0x7d00, 0xff00, false, "mtl"},
    {0x6400, 0xff00, true, "lnl"},    {0xe200, 0xff00, true, "bmg"},
    {0xb000, 0xff00, true, "ptl"},
};

/* An unknown chip with wide registers is taken to have XMX; the self-test has the last word. */
static void identify(xpu_device *device) {
    device->arch = "xe";
    device->has_xmx = !device->is_narrow;
    for (size_t i = 0; i < sizeof chips / sizeof *chips; i++) {
        if ((device->properties.deviceId & chips[i].mask) == chips[i].id) {
            device->arch = chips[i].arch;
            device->has_xmx = chips[i].has_xmx;
            return;
        }
    }
}

static bool has_sub_group(const ze_device_compute_properties_t *compute, uint32_t size) {
    for (uint32_t i = 0; i < compute->numSubGroupSizes && i < ZE_SUBGROUPSIZE_COUNT; i++)
        if (compute->subGroupSizes[i] == size)
            return true;
    return false;
}

static ze_result_t read_memory(xpu_device *device) {
    ze_device_memory_properties_t memories[MOST_ENTRIES];
    ze_device_cache_properties_t caches[MOST_ENTRIES];
    for (int i = 0; i < MOST_ENTRIES; i++) {
        memories[i] =
            (ze_device_memory_properties_t){.stype = ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES};
        caches[i] =
            (ze_device_cache_properties_t){.stype = ZE_STRUCTURE_TYPE_DEVICE_CACHE_PROPERTIES};
    }
    uint32_t count = MOST_ENTRIES;
    ZE_TRY(device->ze->DeviceGetMemoryProperties(device->handle, &count, memories));
    count = MOST_ENTRIES;
    ZE_TRY(device->ze->DeviceGetCacheProperties(device->handle, &count, caches));
    for (int i = 0; i < MOST_ENTRIES; i++) {
        device->memory_total += memories[i].totalSize;
        if (caches[i].cacheSize > device->cache_bytes)
            device->cache_bytes = caches[i].cacheSize;
    }
    ze_device_memory_access_properties_t access = {
        .stype = ZE_STRUCTURE_TYPE_DEVICE_MEMORY_ACCESS_PROPERTIES};
    ZE_TRY(device->ze->DeviceGetMemoryAccessProperties(device->handle, &access));
    device->has_shared_memory =
        access.sharedSingleDeviceAllocCapabilities & ZE_MEMORY_ACCESS_CAP_FLAG_RW;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t find_compute_queues(xpu_device *device, const char **lack) {
    ze_command_queue_group_properties_t groups[MOST_ENTRIES];
    for (int i = 0; i < MOST_ENTRIES; i++)
        groups[i] = (ze_command_queue_group_properties_t){
            .stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES};
    uint32_t count = MOST_ENTRIES;
    ZE_TRY(device->ze->DeviceGetCommandQueueGroupProperties(device->handle, &count, groups));
    for (device->compute_ordinal = 0; device->compute_ordinal < MOST_ENTRIES;
         device->compute_ordinal++)
        if (groups[device->compute_ordinal].flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE)
            return ZE_RESULT_SUCCESS;
    *lack = "it has no compute queue";
    return ZE_RESULT_SUCCESS;
}

static void read_bus_id(xpu_device *device) {
    ze_pci_ext_properties_t pci = {.stype = ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES};
    if (device->ze->DevicePciGetPropertiesExt &&
        device->ze->DevicePciGetPropertiesExt(device->handle, &pci) == ZE_RESULT_SUCCESS)
        snprintf(device->bus_id, sizeof device->bus_id, "%04x:%02x:%02x.%x",
                 pci.address.domain & 0xffffU, pci.address.bus & 0xffU, pci.address.device & 0xffU,
                 pci.address.function & 0xfU);
}

ze_result_t xpu_read_properties(xpu_device *device, const char **lack) {
    const xpu_loader *ze = device->ze;
    ze_device_properties_t *properties = &device->properties;
    properties->stype = ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2;
    ZE_TRY(ze->DeviceGetProperties(device->handle, properties));
    properties->name[sizeof properties->name - 1] = '\0';
    if (properties->type != ZE_DEVICE_TYPE_GPU || properties->vendorId != XPU_VENDOR_INTEL) {
        *lack = "it is not an Intel GPU";
        return ZE_RESULT_SUCCESS;
    }
    ZE_TRY(ze->DeviceGetStatus(device->handle));
    const uint32_t cores = properties->numSlices * properties->numSubslicesPerSlice;
    device->gpu.compute_units = cores ? (int)cores : 1;

    ze_device_compute_properties_t compute = {.stype = ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_PROPERTIES};
    ZE_TRY(ze->DeviceGetComputeProperties(device->handle, &compute));
    if (compute.maxTotalGroupSize < GPU_GROUP || !has_sub_group(&compute, PORTABLE_SUB_GROUP))
        *lack = "it lacks groups of 256 threads in sub-groups of 16";
    device->is_narrow = has_sub_group(&compute, NARROW_SUB_GROUP);
    identify(device);

    /* An older driver would ignore the flag rather than refuse it. */
    ze_api_version_t version;
    ZE_TRY(ze->DriverGetApiVersion(device->driver, &version));
    device->has_in_order_lists = version >= ZE_MAKE_VERSION(1, 7);

    read_bus_id(device);
    ZE_TRY(read_memory(device));
    return find_compute_queues(device, lack);
}
