#include <stdio.h>
#include <stdlib.h>

#include "backends/xpu/stream.h"

/* Every driver takes this much: Intel's take 2048 bytes. */
_Static_assert(sizeof(step_params) <= 1024, "GPU_STEP_TENSORS is too large for a kernel argument");

typedef struct {
    const uint32_t *words;
    size_t bytes;
    const char *options;
} module_image;

/* The build makes module_images.h, with an image for narrow and for wide registers of each module.
 */
#include "module_images.h"

static const struct {
    const char *name;
    module_image narrow, wide;
} sources[XPU_MODULE_COUNT] = {
    [XPU_MODULE_CODEC] = {"codec", CODEC_NARROW, CODEC_WIDE},
    [XPU_MODULE_MATMUL] = {"matmul", MATMUL_NARROW, MATMUL_WIDE},
    [XPU_MODULE_INT8] = {"int8", INT8_NARROW, INT8_WIDE},
    [XPU_MODULE_OPTIMIZER] = {"optimizer", OPTIMIZER_NARROW, OPTIMIZER_WIDE},
    [XPU_MODULE_XMX] = {"XMX", XMX_NARROW, XMX_WIDE},
};

#define IN_CODEC(name, type) [GPU_KERNEL_##name] = {"kbit_" #name, XPU_MODULE_CODEC},
#define IN_MATMUL(name, type) [GPU_KERNEL_##name] = {"kbit_" #name, XPU_MODULE_MATMUL},
#define IN_INT8(name, type) [GPU_KERNEL_##name] = {"kbit_" #name, XPU_MODULE_INT8},
#define IN_OPTIMIZER(name, type) [GPU_KERNEL_##name] = {"kbit_" #name, XPU_MODULE_OPTIMIZER},
#define IN_XMX(name, type) [XPU_KERNEL_##name] = {"kbit_" #name, XPU_MODULE_XMX},
static const struct {
    const char *name;
    xpu_module_id module;
} kernels[XPU_KERNEL_COUNT] = {GPU_CODEC_KERNELS(IN_CODEC) GPU_MATMUL_KERNELS(
    IN_MATMUL) GPU_INT8_KERNELS(IN_INT8) GPU_OPTIMIZER_KERNELS(IN_OPTIMIZER) XMX_KERNELS(IN_XMX)};

void xpu_modules_init(xpu_device *device) {
    for (int id = 0; id < XPU_MODULE_COUNT; id++)
        pthread_mutex_init(&device->modules[id].lock, NULL);
    for (int i = 0; i < XPU_KERNEL_COUNT; i++)
        pthread_mutex_init(&device->kernels[i].lock, NULL);
}

static void unload(xpu_device *device, xpu_module_id id) {
    for (int i = 0; i < XPU_KERNEL_COUNT; i++) {
        if (kernels[i].module == id && device->kernels[i].handle) {
            device->ze->KernelDestroy(device->kernels[i].handle);
            device->kernels[i].handle = NULL;
        }
    }
    if (device->modules[id].handle)
        device->ze->ModuleDestroy(device->modules[id].handle);
    device->modules[id].handle = NULL;
}

void xpu_modules_destroy(xpu_device *device) {
    for (xpu_module_id id = 0; id < XPU_MODULE_COUNT; id++) {
        unload(device, id);
        pthread_mutex_destroy(&device->modules[id].lock);
    }
    for (int i = 0; i < XPU_KERNEL_COUNT; i++)
        pthread_mutex_destroy(&device->kernels[i].lock);
}

static ze_result_t create_kernels(xpu_device *device, xpu_module_id id) {
    /* The pointers are inside a struct, where the driver cannot see which memory must be there. */
    const ze_kernel_indirect_access_flags_t any_memory = ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST |
                                                         ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE |
                                                         ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED;
    for (int i = 0; i < XPU_KERNEL_COUNT; i++) {
        if (kernels[i].module != id)
            continue;
        const ze_kernel_desc_t kernel = {.stype = ZE_STRUCTURE_TYPE_KERNEL_DESC,
                                         .pKernelName = kernels[i].name};
        ze_kernel_handle_t *handle = &device->kernels[i].handle;
        ZE_TRY(device->ze->KernelCreate(device->modules[id].handle, &kernel, handle));
        ZE_TRY(device->ze->KernelSetGroupSize(*handle, GPU_GROUP, 1, 1));
        ZE_TRY(device->ze->KernelSetIndirectAccess(*handle, any_memory));
    }
    return ZE_RESULT_SUCCESS;
}

/* On one line. NULL if there is none. */
static char *read_log(const xpu_device *device, ze_module_build_log_handle_t log) {
    size_t size = 0;
    if (!log || device->ze->ModuleBuildLogGetString(log, &size, NULL) != ZE_RESULT_SUCCESS)
        return NULL;
    char *text = calloc(1, size + 1);
    if (text)
        device->ze->ModuleBuildLogGetString(log, &size, text);
    for (char *at = text; at && *at; at++)
        if ((unsigned char)*at < ' ')
            *at = ' ';
    return text;
}

static bool is_about_the_module(ze_result_t result) {
    return result != ZE_RESULT_ERROR_DEVICE_LOST && result != ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY &&
           result != ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
}

static ze_result_t build(xpu_device *device, xpu_module_id id) {
    const kbit_host *host = device->gpu.host;
    const module_image *image = device->is_narrow ? &sources[id].narrow : &sources[id].wide;
    const ze_module_desc_t source = {.stype = ZE_STRUCTURE_TYPE_MODULE_DESC,
                                     .format = ZE_MODULE_FORMAT_IL_SPIRV,
                                     .inputSize = image->bytes,
                                     .pInputModule = (const uint8_t *)image->words,
                                     .pBuildFlags = image->options};
    host->log(host, KBIT_LOG_INFO, "%s: building the %s module", device->id, sources[id].name);
    xpu_module *module = &device->modules[id];
    ze_module_build_log_handle_t log = NULL;
    ze_result_t result =
        device->ze->ModuleCreate(device->context, device->handle, &source, &module->handle, &log);
    if (result == ZE_RESULT_SUCCESS)
        result = create_kernels(device, id);
    if (result != ZE_RESULT_SUCCESS)
        unload(device, id);
    if (result != ZE_RESULT_SUCCESS && is_about_the_module(result)) {
        module->failure = result;
        char *text = read_log(device, log);
        host->log(host, KBIT_LOG_WARN,
                  "%s: the %s module did not build and is switched off: %s; results stay right but "
                  "come slower. Update Intel's driver. Build log: %s",
                  device->id, sources[id].name, xpu_result_name(result).text,
                  text && text[0] ? text : "empty");
        free(text);
    }
    if (log)
        device->ze->ModuleBuildLogDestroy(log);
    atomic_store(&module->ready, result == ZE_RESULT_SUCCESS);
    return result;
}

kbit_status xpu_need_module(xpu_device *device, xpu_module_id id) {
    xpu_module *module = &device->modules[id];
    if (atomic_load(&module->ready))
        return KBIT_OK;
    pthread_mutex_lock(&module->lock);
    const ze_result_t result =
        module->ready || module->failure ? module->failure : build(device, id);
    pthread_mutex_unlock(&module->lock);
    if (result == ZE_RESULT_SUCCESS || !is_about_the_module(result))
        return xpu_check(device, result, "build a module");
    return device->gpu.host->fail(KBIT_ERROR_UNSUPPORTED, "%s: the %s module did not build: %s",
                                  device->id, sources[id].name, xpu_result_name(result).text);
}

typedef struct {
    xpu_kernel *kernel;
    ze_group_count_t groups;
    const void *params;
    size_t params_size;
} launch;

static ze_result_t append_launch(xpu_device *device, ze_command_list_handle_t list,
                                 const void *command) {
    const launch *start = command;
    ze_kernel_handle_t handle = start->kernel->handle;
    pthread_mutex_lock(&start->kernel->lock);
    ze_result_t result =
        device->ze->KernelSetArgumentValue(handle, 0, start->params_size, start->params);
    if (result == ZE_RESULT_SUCCESS)
        result =
            device->ze->CommandListAppendLaunchKernel(list, handle, &start->groups, NULL, 0, NULL);
    pthread_mutex_unlock(&start->kernel->lock);
    return result;
}

kbit_status xpu_launch(xpu_device *device, int kernel, uint32_t groups, const void *params,
                       size_t params_size, kbit_stream stream) {
    const launch start = {&device->kernels[kernel], {groups, 1, 1}, params, params_size};
    return xpu_check(device, xpu_enqueue(device, stream, append_launch, &start, NULL),
                     "launch a kernel");
}
