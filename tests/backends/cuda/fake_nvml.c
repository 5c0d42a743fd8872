/* A failing call still writes its result, so that a caller that ignores the status is caught. */
#include "tests/backends/cuda/fake_nvml.h"

#include <string.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6 };

#define ENTRY(signature)                                                                           \
    int signature;                                                                                 \
    int signature

unsigned fake_nvml_failures;
int fake_nvml_sessions;
static char gpu;

static int outcome(const void *handle, unsigned call) {
    if (handle != &gpu || fake_nvml_sessions <= 0)
        return INVALID_ARGUMENT;
    return fake_nvml_failures & call ? NOT_SUPPORTED : SUCCESS;
}

ENTRY(nvmlInit_v2(void)) {
    if (fake_nvml_failures & FAIL_INIT)
        return NOT_SUPPORTED;
    fake_nvml_sessions++;
    return SUCCESS;
}

ENTRY(nvmlShutdown(void)) {
    fake_nvml_sessions--;
    return SUCCESS;
}

ENTRY(nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, void **handle)) {
    *handle = &gpu;
    return strcmp(bus_id, FAKE_NVML_BUS_ID) == 0 ? SUCCESS : NOT_FOUND;
}

ENTRY(nvmlDeviceGetMemoryInfo(void *handle, unsigned long long total_free_used[3])) {
    total_free_used[0] = 80000000000;
    total_free_used[1] = 70000000000;
    total_free_used[2] = 10000000000;
    return outcome(handle, FAIL_MEMORY);
}

ENTRY(nvmlDeviceGetUtilizationRates(void *handle, unsigned gpu_memory[2])) {
    gpu_memory[0] = 37;
    gpu_memory[1] = 11;
    return outcome(handle, FAIL_LOAD);
}

ENTRY(nvmlDeviceGetTemperature(void *handle, int sensor, unsigned *celsius)) {
    *celsius = 54;
    return sensor == 0 ? outcome(handle, FAIL_TEMPERATURE) : INVALID_ARGUMENT;
}

ENTRY(nvmlDeviceGetPowerUsage(void *handle, unsigned *milliwatts)) {
    *milliwatts = 85000;
    return outcome(handle, FAIL_POWER);
}
