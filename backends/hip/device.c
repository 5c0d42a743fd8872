/* Describing a device, loading its code object, and starting its kernels. */
#include "backends/hip/device.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/hip/system.h"
#include "common/platform/shell.h"

#define UNSET_OVERRIDE "`" SHELL_UNSET("HSA_OVERRIDE_GFX_VERSION") "`"

enum { MOST_ARGUMENT_BYTES = 4096, TEXT_SIZE = 640 };

_Static_assert(sizeof(step_params) <= MOST_ARGUMENT_BYTES, "lower GPU_STEP_TENSORS");

#define GENERIC_CODE_VERSION HIP_VERSION_OF(6, 4)

#define KERNEL_NAME(name, type) "kbit_" #name,
static const char *const kernel_names[HIP_KERNEL_COUNT] = {
    GPU_KERNELS(KERNEL_NAME) HIP_DOT_KERNELS(KERNEL_NAME) HIP_MATRIX_KERNELS(KERNEL_NAME)};

kbit_status hip_check(const hip_device *device, hip_error error, const char *action) {
    if (hip_forget(device->api, error) == HIP_SUCCESS)
        return KBIT_OK;
    return device->gpu.host->fail(
        error == HIP_ERROR_OUT_OF_MEMORY ? KBIT_ERROR_MEMORY : KBIT_ERROR_DEVICE,
        "%s: cannot %s: %s", device->id, action, device->api->hipGetErrorName(error));
}

int hip_enter(const hip_device *device) {
    int previous = device->ordinal;
    device->api->hipGetDevice(&previous);
    if (previous != device->ordinal)
        device->api->hipSetDevice(device->ordinal);
    return previous;
}

void hip_leave(const hip_device *device, int previous) {
    if (previous != device->ordinal)
        device->api->hipSetDevice(previous);
}

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

/* On RDNA the runtime counts workgroup processors, of two compute units each, unless that mode is
 * switched off. gfx125x has no such mode. */
static int count_compute_units(const hip_properties *properties) {
    const char *mode = system_variable("GPU_ENABLE_WGP_MODE");
    const bool paired = starts_with(properties->chip, "gfx1") &&
                        !starts_with(properties->chip, "gfx125") &&
                        !(mode && (strcmp(mode, "0") == 0 || strcmp(mode, "false") == 0));
    return properties->compute_units > 0 ? properties->compute_units * (paired ? 2 : 1) : 1;
}

kbit_status hip_describe(hip_device *device) {
    const hip_api *api = device->api;
    hip_properties *properties = &device->properties;
    snprintf(device->id, sizeof device->id, "hip:%d", device->ordinal);
    const kbit_status status = hip_check(
        device, hip_read_properties(api, device->ordinal, properties), "read its properties");
    if (status != KBIT_OK)
        return status;
    if (hip_forget(api, api->hipDeviceGetPCIBusId(device->bus_id, sizeof device->bus_id - 1,
                                                  device->ordinal)) != HIP_SUCCESS)
        device->bus_id[0] = '\0';
    if (!properties->name[0])
        snprintf(properties->name, sizeof properties->name, "AMD %.32s", properties->chip);

    /* Runtimes before 6.2 call no GPU integrated, and some count only an APU's carve-out. */
    const system_gpu gpu = system_describe_gpu(device->gpu.host, device->bus_id, properties->chip);
    device->unified = gpu.unified || properties->integrated;
    if (gpu.shared_bytes > properties->memory_bytes)
        properties->memory_bytes = gpu.shared_bytes;
    device->gpu.compute_units = count_compute_units(properties);
    memcpy(device->real_chip, gpu.chip, sizeof gpu.chip);
    device->code = hip_code_object_for(properties->chip);
    return KBIT_OK;
}

KBIT_PRINTF(5)
static kbit_status refuse(const hip_device *device, bool starting, kbit_status status,
                          const char *remedy, const char *format, ...) {
    const kbit_host *host = device->gpu.host;
    char reason[TEXT_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    if (starting)
        host->set_remedy(host, "%s", remedy);
    return host->fail(status, "%s (%.32s) %s%s%s", device->id, device->properties.chip, reason,
                      starting ? "" : "; choose another device, or ", starting ? "" : remedy);
}

/* An override is advised only where the other chip has no instruction that this one lacks. */
static const char *advise_exact_code(const char *chip) {
#define NEWER_RUNTIME "install ROCm 6.4 or later"
#define OR_OVERRIDE(version) NEWER_RUNTIME ", or set HSA_OVERRIDE_GFX_VERSION to " version
    if (starts_with(chip, "gfx101") && hip_has_exact_code("gfx1010"))
        return OR_OVERRIDE("10.1.0");
    if (strstr("gfx902 gfx909 gfx90c", chip) && hip_has_exact_code("gfx900"))
        return OR_OVERRIDE("9.0.0");
    return NEWER_RUNTIME;
}

static kbit_status check_code_fits(const hip_device *device, bool starting) {
    const hip_code_object *code = device->code;
    const int version = device->api->version;
    if (!code) {
        char built[TEXT_SIZE] = "";
        for (const char *const *target = hip_targets; *target; target++)
            snprintf(built + strlen(built), sizeof built - strlen(built), " %s", *target);
        return refuse(device, starting, KBIT_ERROR_NO_DEVICE,
                      "rebuild kbit with `-Damd_targets=native`; if that refuses the chip, it "
                      "needs a newer kbit",
                      "has no code object: this plugin was built for%s", built);
    }
    /* A common override, which RDNA 1 survives only until a kernel uses a dot product. */
    if (starts_with(device->real_chip, "gfx101") &&
        !starts_with(device->properties.chip, "gfx101") &&
        system_variable("HSA_OVERRIDE_GFX_VERSION"))
        return refuse(device, starting, KBIT_ERROR_NO_DEVICE, "run " UNSET_OVERRIDE,
                      "is really a %s, on which that chip's code would fault", device->real_chip);
    if (code->family[0] && version < GENERIC_CODE_VERSION)
        return refuse(device, starting, KBIT_ERROR_NO_DEVICE,
                      advise_exact_code(device->properties.chip),
                      "has only the code object %s, which HIP %d.%d cannot load", code->target,
                      HIP_MAJOR(version), HIP_MINOR(version));
    if (code->wave_size != device->properties.wave_size)
        return refuse(device, starting, KBIT_ERROR_NO_DEVICE,
                      "run " UNSET_OVERRIDE " and `" SHELL_UNSET("GPU_ENABLE_WAVE32_MODE") "`",
                      "has waves of %d threads, and its code object needs %d",
                      device->properties.wave_size, code->wave_size);
    return KBIT_OK;
}

/* After a failure, *step names what failed. */
static hip_error load_module(hip_device *device, const char **step) {
    const hip_api *api = device->api;
    const int count =
        device->code->has_matrix_kernels ? HIP_KERNEL_COUNT : HIP_KERNEL_matrix_short_f16;
    void *module = NULL;
    *step = "the module";
    hip_error error = api->hipModuleLoadData(&module, device->image);
    device->module = error == HIP_SUCCESS ? module : NULL;
    for (int kernel = 0; error == HIP_SUCCESS && kernel < count; kernel++) {
        *step = kernel_names[kernel];
        error = api->hipModuleGetFunction(&device->functions[kernel], module, *step);
    }
    return hip_forget(api, error);
}

kbit_status hip_load_code(hip_device *device, bool starting) {
    const hip_api *api = device->api;
    const kbit_status status = check_code_fits(device, starting);
    if (status != KBIT_OK || device->module)
        return status;
    device->image = hip_code_object_unpack(device->code);
    if (!device->image)
        return refuse(device, starting, KBIT_ERROR_PLUGIN, "install kbit again",
                      "cannot unpack its code object: memory ran out, or the plugin is damaged");
    const char *step;
    const int previous = hip_enter(device);
    const hip_error error = load_module(device, &step);
    hip_leave(device, previous);
    if (error == HIP_SUCCESS) {
        device->gpu.host->log(device->gpu.host, KBIT_LOG_INFO, "%s runs the code object %s",
                              device->id, device->code->target);
        return KBIT_OK;
    }
    hip_unload_code(device);
    device->load_failed = true;
    return refuse(device, starting, KBIT_ERROR_PLUGIN,
                  "install a ROCm that supports this chip, and run " UNSET_OVERRIDE
                  "; AMD_LOG_LEVEL=3 shows the runtime's own reason",
                  "cannot load the code object %s: HIP %d.%d gives %s for %s", device->code->target,
                  HIP_MAJOR(api->version), HIP_MINOR(api->version), api->hipGetErrorName(error),
                  step);
}

bool hip_is_unsupported(const hip_device *device) {
    return device->load_failed || check_code_fits(device, false) != KBIT_OK;
}

void hip_unload_code(hip_device *device) {
    if (device->module) {
        const int previous = hip_enter(device);
        hip_forget(device->api, device->api->hipModuleUnload(device->module));
        hip_leave(device, previous);
    }
    free(device->image);
    device->module = device->image = NULL;
}

kbit_status hip_launch(const hip_device *device, int kernel, uint32_t groups, const void *params,
                       size_t params_size, kbit_stream stream) {
    void *extra[] = {HIP_LAUNCH_BUFFER, (void *)params, HIP_LAUNCH_BUFFER_SIZE, &params_size,
                     HIP_LAUNCH_END};
    const int previous = hip_enter(device);
    const hip_error error = device->api->hipModuleLaunchKernel(
        device->functions[kernel], groups, 1, 1, GPU_GROUP, 1, 1, 0, stream, NULL, extra);
    hip_leave(device, previous);
    return hip_check(device, error, "launch a kernel");
}
