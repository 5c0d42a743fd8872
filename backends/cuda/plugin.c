/* The cuda plugin: finds the devices that it has code for, and prepares them. */
#include <stdio.h>
#include <stdlib.h>

#include "backends/cuda/rounded/plan.h"
#include "backends/cuda/vendor/vendor.h"
#include "backends/cuda/weights/traits.h"

enum { AMPERE = 80, HOPPER = 90 };

/* A runtime works on any driver of its major release, but prefetching to a location needs 12.2. */
enum {
    IS_CUDA_12 = CUDART_VERSION < 13000,
    OLDEST_CUDA = IS_CUDA_12 ? 12020 : CUDART_VERSION / 1000 * 1000,
    OLDEST_DRIVER = IS_CUDA_12 ? 535 : 580,
};

/* From the build, in rising order. The last also has PTX, for later GPUs. */
static const int built_architectures[] = {CUDA_ARCHITECTURES};
static const char *const targets[] = {CUDA_TARGET_NAMES, NULL};
static const char *const tiers[] = {"portable", "turing", "mma", "wgmma", NULL};

typedef struct {
    int count;
    vendor_device devices[];
} cuda_instance;

#define DECLARE_KERNEL(name, type) extern const void *const cuda_kernel_##name;
GPU_KERNELS(DECLARE_KERNEL)
#define KERNEL_SLOT(name, type) &cuda_kernel_##name,
static const void *const *const portable_kernels[] = {GPU_KERNELS(KERNEL_SLOT)};

static kbit_status launch_portable(gpu_device *device, gpu_kernel kernel, uint32_t groups,
                                   const void *params, size_t params_size, kbit_stream stream) {
    (void)params_size;
    const cuda_grid grid = {
        .function = *portable_kernels[kernel], .blocks = groups, .threads = GPU_GROUP};
    return cuda_launch((cuda_device *)device, &grid, params, stream);
}

static const gpu_backend backend = {
    .launch = launch_portable,
    .matmul4 = cuda_matmul4,
    .int8_product = cuda_int8_product,
    .matmul4_low_rank = cuda_matmul4_low_rank,
    .matmul4_multi = cuda_matmul4_multi,
    .matmul4_traits = CUDA_TRAITS,
    .gains_from_rounding = cuda_gains_from_rounding,
    .round_lines = cuda_round_lines,
    .int8_adds_term = true,
    .runtime = &cuda_runtime,
};

/* Which of the built architectures the driver will run on that one; 0 if none. */
static int code_for(int architecture) {
    const int count = sizeof built_architectures / sizeof *built_architectures;
    for (int i = count - 1; i >= 0; i--) {
        const int built = built_architectures[i];
        if (built <= architecture && (built / 10 == architecture / 10 || i == count - 1))
            return built;
    }
    return 0;
}

static kbit_status explain_no_devices(const kbit_host *host, cudaError_t error, int driver) {
    if (error == cudaErrorStubLibrary) {
        host->set_remedy(host, "remove the CUDA toolkit's `stubs` folder from LD_LIBRARY_PATH");
        return host->fail(KBIT_ERROR_NO_DEVICE, "libcuda.so.1 is the toolkit's stub, not a driver");
    }
    if (driver == 0) {
        host->set_remedy(host, "with an NVIDIA GPU, install its driver; in a container, start it "
                               "with `--gpus all`");
        return host->fail(KBIT_ERROR_NO_DEVICE, "no NVIDIA driver: libcuda.so.1 cannot be loaded");
    }
    if (error == cudaErrorInsufficientDriver || driver < OLDEST_CUDA) {
        host->set_remedy(host, "install an NVIDIA driver for CUDA %d (version %d or later)",
                         CUDART_VERSION / 1000, OLDEST_DRIVER);
        return host->fail(KBIT_ERROR_NO_DEVICE,
                          "the NVIDIA driver is too old: it supports CUDA %d.%d, and this plugin "
                          "needs %d.%d",
                          driver / 1000, driver % 1000 / 10, OLDEST_CUDA / 1000,
                          OLDEST_CUDA % 1000 / 10);
    }
    const bool none = error == cudaErrorNoDevice || error == cudaSuccess;
    host->set_remedy(host, none ? "check that `nvidia-smi` lists the GPU, and that "
                                  "CUDA_VISIBLE_DEVICES does not hide it"
                                : "check `nvidia-smi`; after a driver update, reboot");
    return host->fail(KBIT_ERROR_NO_DEVICE, "the NVIDIA driver reports no device: %s",
                      none ? "none is visible" : cudaGetErrorString(error));
}

static int attribute(enum cudaDeviceAttr which, int ordinal) {
    int value = 0;
    cudaDeviceGetAttribute(&value, which, ordinal);
    return value;
}

static bool find_driver_function(const char *name, void *slot) {
    enum { SIGNATURE_VERSION = 12000 };
    return cudaGetDriverEntryPointByVersion(name, slot, SIGNATURE_VERSION, cudaEnableDefault,
                                            NULL) == cudaSuccess &&
           *(void **)slot;
}

static void describe(cuda_device *device, const kbit_host *host, int ordinal) {
    device->gpu = (gpu_device){.backend = &backend,
                               .host = host,
                               .compute_units = attribute(cudaDevAttrMultiProcessorCount, ordinal)};
    device->ordinal = ordinal;
    device->architecture = 10 * attribute(cudaDevAttrComputeCapabilityMajor, ordinal) +
                           attribute(cudaDevAttrComputeCapabilityMinor, ordinal);
    device->shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal);
    const int code = code_for(device->architecture);
    device->overlaps_kernels = code >= HOPPER;
    const bool has_wgmma = code == HOPPER && device->architecture == HOPPER;
    device->tier_count = 1 + (has_wgmma        ? CUDA_TIER_WGMMA
                              : code >= AMPERE ? CUDA_TIER_MMA
                              : code           ? CUDA_TIER_TURING
                                               : 0);
    snprintf(device->id, sizeof device->id, "cuda:%d", ordinal);
    snprintf(device->arch, sizeof device->arch, "sm_%d", device->architecture);
}

static kbit_status refuse_architecture(const cuda_device *device) {
    const kbit_host *host = device->gpu.host;
    return host->fail(KBIT_ERROR_NO_DEVICE,
                      "cuda:%d is an %s, and this plugin was built for " CUDA_TARGET_LIST
                      "; rebuild with -Dnvidia_targets=native (sm_75 is the oldest possible)",
                      device->ordinal, device->arch);
}

static kbit_status create(const kbit_host *host, void **instance, int32_t *device_count) {
    int count = 0, driver_release = 0;
    const cudaError_t error = cudaGetDeviceCount(&count);
    cudaDriverGetVersion(&driver_release);
    if (error != cudaSuccess || count <= 0 || driver_release < OLDEST_CUDA)
        return explain_no_devices(host, error, driver_release);
    cuda_driver driver;
    if (!find_driver_function("cuCtxGetCurrent", &driver.get_context) ||
        !find_driver_function("cuCtxSetCurrent", &driver.set_context) ||
        !find_driver_function("cuStreamIsCapturing", &driver.is_capturing) ||
        !find_driver_function("cuTensorMapEncodeTiled", &driver.encode_tensor_map))
        return host->fail(KBIT_ERROR_PLUGIN, "the NVIDIA driver lacks a function of CUDA 12");

    cuda_instance *cuda = calloc(1, sizeof *cuda + (size_t)count * sizeof *cuda->devices);
    if (!cuda)
        return host->fail(KBIT_ERROR_MEMORY, "out of host memory");
    cuda->count = count;
    bool any_usable = false;
    for (int i = 0; i < count; i++) {
        describe(&cuda->devices[i].cuda, host, i);
        cuda->devices[i].cuda.driver = driver;
        any_usable = any_usable || code_for(cuda->devices[i].cuda.architecture);
    }
    if (!any_usable) {
        const kbit_status status = refuse_architecture(&cuda->devices[0].cuda);
        free(cuda);
        return status;
    }
    for (int i = 0; i < count; i++)
        vendor_start(&cuda->devices[i]);
    *instance = cuda;
    *device_count = count;
    return KBIT_OK;
}

static void destroy(void *instance) {
    cuda_instance *cuda = instance;
    for (int i = 0; i < cuda->count; i++) {
        vendor_stop(&cuda->devices[i]);
        gpu_release(&cuda->devices[i].cuda.gpu);
    }
    free(cuda);
}

static kbit_status get_device(void *instance, int32_t index, void **state, kbit_device_info *info) {
    cuda_device *device = &((cuda_instance *)instance)->devices[index].cuda;
    struct cudaDeviceProp properties;
    const kbit_status status =
        cuda_check(device, cudaGetDeviceProperties(&properties, index), "read its properties");
    if (status != KBIT_OK)
        return status;
    snprintf(device->name, sizeof device->name, "%s", properties.name);
    snprintf(device->bus_id, sizeof device->bus_id, "%04x:%02x:%02x.0",
             (unsigned)properties.pciDomainID, (unsigned)properties.pciBusID & 0xffU,
             (unsigned)properties.pciDeviceID & 0xffU);
    info->name = device->name;
    info->arch = device->arch;
    info->bus_id = device->bus_id;
    info->kind = properties.integrated ? KBIT_DEVICE_INTEGRATED_GPU : KBIT_DEVICE_DISCRETE_GPU;
    info->memory_total = properties.totalGlobalMem;
    info->cache_bytes = (uint64_t)properties.l2CacheSize;
    info->compute_units = device->gpu.compute_units;
    info->tier_count = device->tier_count;
    info->unsupported = !code_for(device->architecture);
    *state = device;
    return KBIT_OK;
}

static kbit_status load_kernels(cuda_device *device) {
    kbit_status status = KBIT_OK;
    for (int kernel = 0; status == KBIT_OK && kernel < GPU_KERNEL_COUNT; kernel++)
        status = cuda_load_kernel(device, *portable_kernels[kernel], 0);
    if (status == KBIT_OK)
        status = vendor_load_kernels((vendor_device *)device);
    if (status == KBIT_OK)
        status = rounded_prepare(device);
    return status == KBIT_OK ? cuda_load_tuned_kernels(device) : status;
}

/* Another stream of the process may be capturing a graph. That forbids the default stream, and
 * allocations by a thread that has not opted out. */
static kbit_status prepare_apart(cuda_device *device) {
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    kbit_status status = load_kernels(device);
    gpu_release(&device->gpu);
    if (status == KBIT_OK)
        status = cuda_runtime.stream_create(device, &device->default_stream);
    if (status == KBIT_OK) {
        status = gpu_prepare(&device->gpu);
        if (status == KBIT_OK)
            status = cuda_self_test(device);
        if (status == KBIT_OK)
            status = cuda_runtime.stream_synchronize(device, NULL);
        cuda_runtime.stream_destroy(device, device->default_stream);
    }
    device->default_stream = NULL;
    cudaThreadExchangeStreamCaptureMode(&mode);
    return status;
}

static kbit_status prepare(void *state) {
    cuda_device *device = state;
    if (!code_for(device->architecture))
        return refuse_architecture(device);
    CUcontext previous = NULL;
    device->driver.get_context(&previous);
    kbit_status status = cuda_check(device, cudaSetDevice(device->ordinal), "start a context");
    if (status == KBIT_OK) {
        device->driver.get_context(&device->context);
        status = prepare_apart(device);
    }
    device->driver.set_context(previous);
    return status;
}

/* The core makes the standard codebooks as it prepares a device, so the same holds for them. */
static kbit_status create_codebook(void *state, const kbit_codebook *codebook, void **made) {
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    CUcontext previous = cuda_enter(state);
    cudaThreadExchangeStreamCaptureMode(&mode);
    const kbit_status status = gpu_codebook_create(state, codebook, made);
    cudaThreadExchangeStreamCaptureMode(&mode);
    cuda_leave(state, previous);
    return status;
}

static void get_usage(void *state, kbit_device_usage *usage) {
    cuda_read_sensors(state, usage);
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
        .get_usage = get_usage,
        .codebook_create = create_codebook,
        .codebook_destroy = gpu_codebook_destroy,
        .runtime = &cuda_runtime,
        .ops = &vendor_ops,
    };
    (void)abi_major;
    (void)abi_minor;
    vendor_fill_ops();
    return &plugin;
}
