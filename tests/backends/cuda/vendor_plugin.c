/* The cuda plugin's vendor route on the host: its real choices, panels, kernels and calls of the
 * library, with the CPU plugin in place of the fused kernels. KBIT_TEST_FUSED_KERNEL is the name
 * that those give. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "backends/cuda/vendor/vendor.h"
#include "backends/gpu/plan.h"
#include "tests/backends/cuda/vendor_kernels.h"

static const kbit_plugin *cpu;

typedef struct {
    vendor_device vendor;
    void *instance, *state; /* the CPU plugin's */
} host_device;

static kbit_status name_kernel(kbit_status status, kbit_call *call) {
    const char *name = getenv("KBIT_TEST_FUSED_KERNEL");
    call->kernel = name ? name : "fused";
    call->workspace_wanted = 0;
    return status;
}

#define ON_CPU(name)                                                                               \
    kbit_status gpu_##name(void *device, const kbit_##name##_args *args, kbit_call *call) {        \
        kbit_call alone = *call;                                                                   \
        alone.workspace = NULL;                                                                    \
        alone.workspace_bytes = 0;                                                                 \
        return name_kernel(cpu->ops->name(((host_device *)device)->state, args, &alone), call);    \
    }
GPU_OPS(ON_CPU)

/* The one portable kernel that the route starts itself lists the outlier columns. */
static kbit_status list_outliers(gpu_device *device, gpu_kernel kernel, uint32_t groups,
                                 const void *params, size_t params_size, kbit_stream stream) {
    (void)device, (void)groups, (void)params_size, (void)stream;
    const int8_params *p = params;
    *p->outlier_count = 0;
    for (int64_t column = 0; column < p->columns; column++)
        if (p->outliers[column])
            p->indices[(*p->outlier_count)++] = column;
    return kernel == GPU_KERNEL_int8_list ? KBIT_OK : KBIT_ERROR_DEVICE;
}

/* The linker puts this between launch.c and the planners' own function, since the state of a
 * codebook here is the CPU plugin's. */
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
weight_params __real_gpu_weight_params(const kbit_weight4 *weight, int64_t row_length);
weight_params __wrap_gpu_weight_params(const kbit_weight4 *weight, int64_t row_length);

weight_params __wrap_gpu_weight_params(const kbit_weight4 *weight, int64_t row_length) {
    static _Thread_local code_table table;
    kbit_weight4 copy = *weight;
    codebook_params state = {.table = &table};
    const kbit_codebook nested = {.state = &state};
    if (weight->nested_codebook)
        memcpy(table.values, weight->nested_codebook->values, sizeof table.values);
    copy.nested_codebook = &nested;
    return __real_gpu_weight_params(&copy, row_length);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

kbit_status cuda_launch(const cuda_device *device, const cuda_grid *grid, const void *params,
                        kbit_stream stream) {
    (void)device, (void)stream;
    run_serially(grid->function, grid->blocks, params);
    return grid->blocks ? KBIT_OK : KBIT_ERROR_DEVICE;
}

kbit_status cuda_load_kernel(const cuda_device *device, const void *function, int shared_bytes) {
    (void)device, (void)function, (void)shared_bytes;
    return KBIT_OK;
}

CUcontext cuda_enter(const cuda_device *device) {
    return device->context;
}

void cuda_leave(const cuda_device *device, CUcontext previous) {
    (void)device, (void)previous;
}

// NOLINTNEXTLINE(readability-non-const-parameter): the runtime declares it
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    (void)mode;
    return cudaSuccess;
}

static kbit_status create(const kbit_host *host, void **instance, int32_t *device_count) {
    static const gpu_backend backend = {.launch = list_outliers};
    host_device *device = calloc(1, sizeof *device);
    if (!device)
        return KBIT_ERROR_MEMORY;
    device->vendor.cuda =
        (cuda_device){.gpu = {.backend = &backend, .host = host, .compute_units = 1},
                      .architecture = 75,
                      .id = "cuda:0",
                      .name = "Stand-in (R) GPU",
                      .arch = "sm_75"};
    vendor_start(&device->vendor);
    *instance = device;
    return cpu->create(host, &device->instance, device_count);
}

static void destroy(void *instance) {
    host_device *device = instance;
    vendor_stop(&device->vendor);
    cpu->destroy(device->instance);
    free(device);
}

static kbit_status get_device(void *instance, int32_t index, void **state, kbit_device_info *info) {
    host_device *device = instance;
    *state = device;
    return cpu->get_device(device->instance, index, &device->state, info);
}

static kbit_status prepare(void *device) {
    return cpu->prepare ? cpu->prepare(((host_device *)device)->state) : KBIT_OK;
}

static kbit_status codebook_create(void *device, const kbit_codebook *codebook, void **state) {
    return cpu->codebook_create(((host_device *)device)->state, codebook, state);
}

static void codebook_destroy(void *device, void *state) {
    cpu->codebook_destroy(((host_device *)device)->state, state);
}

const kbit_plugin *kbit_plugin_entry(uint32_t abi_major, uint32_t abi_minor) {
    static const kbit_plugin table = {.struct_size = sizeof table,
                                      .abi_major = KBIT_ABI_MAJOR,
                                      .abi_minor = KBIT_ABI_MINOR,
                                      .understood_minor = KBIT_ABI_MINOR,
                                      .create = create,
                                      .destroy = destroy,
                                      .get_device = get_device,
                                      .prepare = prepare,
                                      .codebook_create = codebook_create,
                                      .codebook_destroy = codebook_destroy,
                                      .ops = &vendor_ops};
    const kbit_plugin *(*entry)(uint32_t, uint32_t);
    *(void **)&entry = dlsym(dlopen(CPU_PLUGIN_PATH, RTLD_NOW), "kbit_plugin_entry");
    cpu = entry(abi_major, abi_minor);
    vendor_fill_ops();
    return &table;
}
