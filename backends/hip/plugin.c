/* The hip plugin: finds the runtime and its devices, and says why when there are none. */
#include <stdlib.h>

#include "backends/gpu/plan.h"
#include "backends/hip/device.h"
#include "backends/hip/system.h"
#include "common/platform/shell.h"

static const char *const tiers[] = {"portable", "dot", "matrix", NULL};

typedef struct {
    hip_api api;
    int count;
    hip_device devices[];
} hip_instance;

static kbit_status launch_portable(gpu_device *device, gpu_kernel kernel, uint32_t groups,
                                   const void *params, size_t params_size, kbit_stream stream) {
    return hip_launch((hip_device *)device, kernel, groups, params, params_size, stream);
}

static const gpu_backend backend = {
    .launch = launch_portable,
    .matmul4 = tuned_matmul4,
    .int8_product = tuned_int8,
    .matmul4_traits = FLAT_TRAITS | PACKED_TRAITS,
    .gains_from_rounding = tuned_gains_from_rounding,
    .runtime = &hip_runtime,
};

/* With `certain`, only a value that can select nothing counts. */
static kbit_status check_visibility(const kbit_host *host, bool certain) {
    static const char *const variables[] = {"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES",
                                            "CUDA_VISIBLE_DEVICES", NULL};
    for (const char *const *name = variables; *name; name++) {
        const char *value = system_variable(*name);
        if (!value)
            continue;
        const char first = value[strspn(value, " ")];
        if (certain ? first && first != '-' : first == '0')
            continue;
        host->set_remedy(host, "run `" SHELL_UNSET("%s") "`", *name);
        return host->fail(KBIT_ERROR_NO_DEVICE, "%s='%.64s' %s every GPU", *name, value,
                          certain ? "hides" : "may hide");
    }
    return KBIT_OK;
}

static kbit_status explain_no_devices(const kbit_host *host, const hip_api *api, hip_error error) {
    if (check_visibility(host, true) != KBIT_OK || system_check_access(host) != KBIT_OK ||
        check_visibility(host, false) != KBIT_OK)
        return KBIT_ERROR_NO_DEVICE;
    host->set_remedy(host, "install a ROCm that supports this chip, and point ROCM_PATH at it; "
                           "AMD_LOG_LEVEL=3 shows the runtime's own reason");
    return host->fail(KBIT_ERROR_NO_DEVICE, "the HIP runtime %s reports no device (%s)", api->path,
                      api->hipGetErrorName(error));
}

static void destroy(void *instance) {
    hip_instance *hip = instance;
    for (int i = 0; i < hip->count; i++) {
        gpu_release(&hip->devices[i].gpu);
        hip_unload_code(&hip->devices[i]);
    }
    free(hip);
}

/* A plugin can give way to the next backend only while it starts, so one code object is loaded
 * then. It begins with the caller's device, to leave other processes' GPUs alone. */
static kbit_status prove_any_device(hip_instance *hip) {
    int current = 0;
    hip_forget(&hip->api, hip->api.hipGetDevice(&current));
    kbit_status status = KBIT_ERROR_NO_DEVICE;
    for (int i = 0; i < hip->count && status != KBIT_OK; i++)
        status = hip_load_code(&hip->devices[(current + i) % hip->count], true);
    return status;
}

static kbit_status create(const kbit_host *host, void **instance, int32_t *device_count) {
    hip_api api;
    kbit_status status = hip_api_open(host, &api);
    if (status != KBIT_OK)
        return status;
    int count = 0;
    hip_error error = api.hipInit(0);
    if (error == HIP_SUCCESS)
        error = api.hipGetDeviceCount(&count);
    if (hip_forget(&api, error) != HIP_SUCCESS || count <= 0)
        return explain_no_devices(host, &api, error);
    host->log(host, KBIT_LOG_INFO, "using HIP %d.%d from %s", HIP_MAJOR(api.version),
              HIP_MINOR(api.version), api.path);

    hip_instance *hip = calloc(1, sizeof *hip + (size_t)count * sizeof *hip->devices);
    if (!hip)
        return host->fail(KBIT_ERROR_MEMORY, "out of host memory");
    hip->api = api;
    while (hip->count < count && status == KBIT_OK) {
        hip_device *device = &hip->devices[hip->count];
        device->gpu = (gpu_device){.backend = &backend, .host = host};
        device->api = &hip->api;
        device->ordinal = hip->count++;
        status = hip_describe(device);
    }
    if (status == KBIT_OK)
        status = prove_any_device(hip);
    if (status != KBIT_OK) {
        destroy(hip);
        return status;
    }
    *instance = hip;
    *device_count = count;
    return KBIT_OK;
}

static kbit_status get_device(void *instance, int32_t index, void **state, kbit_device_info *info) {
    hip_device *device = &((hip_instance *)instance)->devices[index];
    const hip_properties *properties = &device->properties;
    info->name = properties->name;
    info->arch = properties->chip;
    info->bus_id = device->bus_id;
    info->kind = device->unified ? KBIT_DEVICE_INTEGRATED_GPU : KBIT_DEVICE_DISCRETE_GPU;
    info->memory_total = properties->memory_bytes;
    info->cache_bytes = properties->cache_bytes > 0 ? (uint64_t)properties->cache_bytes : 0;
    info->compute_units = device->gpu.compute_units;
    info->tier_count = 1 + (device->code ? HIP_TIER_DOT + device->code->has_matrix_kernels : 0);
    info->unsupported = hip_is_unsupported(device);
    *state = device;
    return KBIT_OK;
}

static kbit_status prepare(void *state) {
    hip_device *device = state;
    gpu_release(&device->gpu);
    kbit_status status = hip_load_code(device, false);
    if (status == KBIT_OK)
        status = gpu_prepare(&device->gpu);
    if (status == KBIT_OK)
        status = tuned_prepare(device);
    device->prepared = status == KBIT_OK;
    return status;
}

/* The runtime is asked only where sysfs is silent, and only about a device that is in use. */
static void get_usage(void *state, kbit_device_usage *usage) {
    const hip_device *device = state;
    system_read_usage(device->gpu.host, device->bus_id, usage);
    if (usage->memory_free >= 0 || !device->prepared)
        return;
    size_t available;
    size_t total;
    const int previous = hip_enter(device);
    if (hip_forget(device->api, device->api->hipMemGetInfo(&available, &total)) == HIP_SUCCESS)
        usage->memory_free = (int64_t)available;
    hip_leave(device, previous);
}

const kbit_plugin *kbit_plugin_entry(uint32_t abi_major, uint32_t abi_minor) {
    static const kbit_plugin plugin = {
        .struct_size = sizeof plugin,
        .abi_major = KBIT_ABI_MAJOR,
        .abi_minor = KBIT_ABI_MINOR,
        .understood_minor = 2,
        .priority = KBIT_PRIORITY_BUILT_IN,
        .version = KBIT_VERSION,
        .targets = hip_targets,
        .tiers = tiers,
        .create = create,
        .destroy = destroy,
        .get_device = get_device,
        .prepare = prepare,
        .get_usage = get_usage,
        .codebook_create = gpu_codebook_create,
        .codebook_destroy = gpu_codebook_destroy,
        .runtime = &hip_runtime,
        .ops = &gpu_ops,
    };
    (void)abi_major;
    (void)abi_minor;
    return &plugin;
}
