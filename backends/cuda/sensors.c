/* Load, temperature, power and free memory from NVML, which comes with the driver and needs no
 * context on the device. It is opened at run time, and a figure that it lacks stays unknown. */
#include <dlfcn.h>

#include "backends/cuda/device.h"

enum { NVML_OK = 0, NVML_GPU_SENSOR = 0 };

typedef struct {
    unsigned long long total, free, used;
} nvml_memory;

typedef struct {
    unsigned gpu, memory;
} nvml_utilization;

#define FIND(library, variable, name) (*(void **)&(variable) = dlsym(library, name))

static void read_figures(void *nvml, void *handle, kbit_device_usage *usage) {
    int (*get_memory)(void *, nvml_memory *);
    int (*get_utilization)(void *, nvml_utilization *);
    int (*get_temperature)(void *, int, unsigned *);
    int (*get_power)(void *, unsigned *);
    nvml_memory memory;
    nvml_utilization utilization;
    unsigned value;
    if (FIND(nvml, get_memory, "nvmlDeviceGetMemoryInfo") && get_memory(handle, &memory) == NVML_OK)
        usage->memory_free = (int64_t)memory.free;
    if (FIND(nvml, get_utilization, "nvmlDeviceGetUtilizationRates") &&
        get_utilization(handle, &utilization) == NVML_OK)
        usage->load_percent = utilization.gpu;
    if (FIND(nvml, get_temperature, "nvmlDeviceGetTemperature") &&
        get_temperature(handle, NVML_GPU_SENSOR, &value) == NVML_OK)
        usage->temperature_millicelsius = (int64_t)value * 1000;
    if (FIND(nvml, get_power, "nvmlDeviceGetPowerUsage") && get_power(handle, &value) == NVML_OK)
        usage->power_milliwatts = value;
}

void cuda_read_sensors(const cuda_device *device, kbit_device_usage *usage) {
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!nvml)
        return;
    int (*init)(void);
    int (*shutdown)(void);
    int (*by_bus_id)(const char *, void **);
    if (FIND(nvml, init, "nvmlInit_v2") && FIND(nvml, shutdown, "nvmlShutdown") &&
        FIND(nvml, by_bus_id, "nvmlDeviceGetHandleByPciBusId_v2") && init() == NVML_OK) {
        void *handle = NULL;
        if (by_bus_id(device->bus_id, &handle) == NVML_OK)
            read_figures(nvml, handle, usage);
        shutdown();
    }
    dlclose(nvml);
}
