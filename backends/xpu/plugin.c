/* The xpu plugin: finds Intel GPUs through Level Zero, and gives each a context. */
#include <stdio.h>
#include <stdlib.h>

#include "backends/gpu/plan.h"
#include "backends/xpu/stream.h"

enum { MOST_DEVICES = 64, REASON_SIZE = 512 };

static const char *const targets[] = {"spirv64", NULL};
static const char *const tiers[] = {"portable", "xmx", NULL};

typedef struct {
    xpu_loader ze;
    int count;
    xpu_device *devices[MOST_DEVICES];
    char failure[REASON_SIZE]; /* why the last GPU that was passed over cannot be used */
} xpu_instance;

/* The ops that have a kernel, each with its module. The core composes or stages any other. */
/* clang-format off */
#define XPU_OPS(X)                                                                                 \
    X(quantize4, CODEC) X(dequantize4, CODEC) X(quantize8, CODEC) X(dequantize8, CODEC)            \
    X(matmul, MATMUL) X(matmul4, MATMUL) X(matmul4_backward, MATMUL)                               \
    X(matmul4_grouped, MATMUL) X(matmul4_grouped_backward, MATMUL)                                 \
    X(int8_quantize, INT8) X(int8_outliers, INT8) X(int8_dequantize, INT8)                         \
    X(int8_matmul, INT8) X(int8_rescale, INT8) X(int8_linear, INT8)                                \
    X(optimizer_step, OPTIMIZER) X(gather_columns, MATMUL)
/* clang-format on */

/* A query builds the module too, since whether it builds decides the route. */
#define DEFINE_OP(name, module)                                                                    \
    static kbit_status run_##name(void *device, const kbit_##name##_args *args, kbit_call *call) { \
        const kbit_status status = xpu_need_module(device, XPU_MODULE_##module);                   \
        return status == KBIT_OK ? gpu_##name(device, args, call) : status;                        \
    }
XPU_OPS(DEFINE_OP)
#define OP_SLOT(name, module) .name = run_##name,
static const kbit_op_table ops = {.struct_size = sizeof ops, XPU_OPS(OP_SLOT)};

static kbit_status launch_portable(gpu_device *device, gpu_kernel kernel, uint32_t groups,
                                   const void *params, size_t params_size, kbit_stream stream) {
    return xpu_launch((xpu_device *)device, (int)kernel, groups, params, params_size, stream);
}

static const gpu_backend backend = {
    .launch = launch_portable,
    .matmul4 = xpu_matmul4,
    .int8_product = xpu_int8_product,
    .matmul4_traits = FLAT_TRAITS | PACKED_TRAITS,
    .gains_from_rounding = xpu_gains_from_rounding,
    .runtime = &xpu_runtime,
};

static void add_device(xpu_instance *xpu, const kbit_host *host, ze_driver_handle_t driver,
                       ze_device_handle_t handle) {
    xpu_device *device = calloc(1, sizeof *device);
    if (!device)
        return;
    device->gpu = (gpu_device){.backend = &backend, .host = host};
    device->ze = &xpu->ze;
    device->driver = driver;
    device->handle = handle;
    const char *lack = NULL;
    const ze_result_t result = xpu_read_properties(device, &lack);
    if (result != ZE_RESULT_SUCCESS || lack) {
        const xpu_name name = xpu_result_name(result);
        snprintf(xpu->failure, sizeof xpu->failure, "the Level Zero device '%s' cannot be used: %s",
                 device->properties.name, lack ? lack : name.text);
        host->log(host, lack ? KBIT_LOG_INFO : KBIT_LOG_WARN, "%s", xpu->failure);
        host->set_remedy(host, lack ? "use an Intel GPU from Iris Xe on"
                                    : "look for a GPU hang in `dmesg`, and reboot");
        free(device);
        return;
    }
    snprintf(device->id, sizeof device->id, "xpu:%d", xpu->count);
    pthread_mutex_init(&device->marks.lock, NULL);
    pthread_mutex_init(&device->streams_lock, NULL);
    pthread_mutex_init(&device->trial_lock, NULL);
    xpu_modules_init(device);
    xpu->devices[xpu->count++] = device;
}

static kbit_status find_devices(xpu_instance *xpu, const kbit_host *host) {
    ze_driver_handle_t drivers[XPU_MOST_DRIVERS];
    uint32_t driver_count = 0;
    const kbit_status status = xpu_open_loader(host, &xpu->ze, drivers, &driver_count);
    if (status != KBIT_OK)
        return status;
    ze_result_t worst = ZE_RESULT_SUCCESS;
    for (uint32_t i = 0; i < driver_count && xpu->count < MOST_DEVICES; i++) {
        ze_device_handle_t handles[MOST_DEVICES];
        uint32_t count = (uint32_t)(MOST_DEVICES - xpu->count);
        const ze_result_t result = xpu->ze.DeviceGet(drivers[i], &count, handles);
        worst = result == ZE_RESULT_SUCCESS ? worst : result;
        for (uint32_t j = 0; result == ZE_RESULT_SUCCESS && j < count; j++)
            add_device(xpu, host, drivers[i], handles[j]);
    }
    if (xpu->count)
        return KBIT_OK;
    return xpu->failure[0] ? host->fail(KBIT_ERROR_NO_DEVICE, "%s", xpu->failure)
                           : xpu_explain_absence(host, worst);
}

static kbit_status create(const kbit_host *host, void **instance, int32_t *device_count) {
    xpu_instance *xpu = calloc(1, sizeof *xpu);
    if (!xpu)
        return host->fail(KBIT_ERROR_MEMORY, "out of host memory");
    const kbit_status status = find_devices(xpu, host);
    if (status != KBIT_OK) {
        free(xpu);
        return status;
    }
    *instance = xpu;
    *device_count = xpu->count;
    return KBIT_OK;
}

static void destroy_device(xpu_device *device) {
    gpu_release(&device->gpu);
    while (device->streams)
        xpu_stream_destroy(device, device->streams);
    xpu_modules_destroy(device);
    xpu_marks_destroy(device);
    if (device->owns_context)
        device->ze->ContextDestroy(device->context);
    pthread_mutex_destroy(&device->marks.lock);
    pthread_mutex_destroy(&device->streams_lock);
    pthread_mutex_destroy(&device->trial_lock);
    free(device);
}

static void destroy(void *instance) {
    xpu_instance *xpu = instance;
    for (int i = 0; i < xpu->count; i++)
        destroy_device(xpu->devices[i]);
    free(xpu);
}

static kbit_status get_device(void *instance, int32_t index, void **state, kbit_device_info *info) {
    xpu_device *device = ((xpu_instance *)instance)->devices[index];
    info->name = device->properties.name;
    info->arch = device->arch;
    info->bus_id = device->bus_id;
    info->kind = device->properties.flags & ZE_DEVICE_PROPERTY_FLAG_INTEGRATED
                     ? KBIT_DEVICE_INTEGRATED_GPU
                     : KBIT_DEVICE_DISCRETE_GPU;
    info->memory_total = device->memory_total;
    info->cache_bytes = device->cache_bytes;
    info->compute_units = device->gpu.compute_units;
    info->tier_count = 1 + (device->has_xmx ? XPU_TIER_XMX : XPU_TIER_PORTABLE);
    *state = device;
    return KBIT_OK;
}

static kbit_status adopt(void *state, const kbit_native_device *native) {
    xpu_device *device = state;
    if (native->device != device->handle)
        return KBIT_ERROR_NO_DEVICE;
    if (!device->context)
        device->context = native->context;
    if (device->context == native->context)
        return KBIT_OK;
    return device->gpu.host->fail(KBIT_ERROR_ARGUMENT,
                                  "%s already works in another Level Zero context; adopt before "
                                  "its first use, or create another kbit_context",
                                  device->id);
}

static ze_result_t open_device(xpu_device *device) {
    if (!device->context) {
        const ze_context_desc_t context = {.stype = ZE_STRUCTURE_TYPE_CONTEXT_DESC};
        ZE_TRY(device->ze->ContextCreate(device->driver, &context, &device->context));
        device->owns_context = true;
    }
    return device->default_stream ? ZE_RESULT_SUCCESS
                                  : xpu_stream_create(device, NULL, &device->default_stream);
}

static kbit_status prepare(void *state) {
    xpu_device *device = state;
    const kbit_status status = xpu_check(device, open_device(device), "start a context");
    return status == KBIT_OK ? gpu_prepare(&device->gpu) : status;
}

const kbit_plugin *kbit_plugin_entry(uint32_t abi_major, uint32_t abi_minor) {
    static const kbit_plugin plugin = {
        .struct_size = sizeof plugin,
        .abi_major = KBIT_ABI_MAJOR,
        .abi_minor = KBIT_ABI_MINOR,
        .understood_minor = 2,
        .priority = KBIT_PRIORITY_BUILT_IN,
        .version = KBIT_VERSION,
        .targets = targets,
        .tiers = tiers,
        .create = create,
        .destroy = destroy,
        .get_device = get_device,
        .prepare = prepare,
        .codebook_create = gpu_codebook_create,
        .codebook_destroy = gpu_codebook_destroy,
        .runtime = &xpu_runtime,
        .ops = &ops,
        .adopt = adopt,
    };
    (void)abi_major;
    (void)abi_minor;
    return &plugin;
}
