/* The stand-in's GPUs and errors. STAND_IN_MAJOR is the version of HIP that it imitates. */
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/backends/hip/stand_in.h"

enum { MOST_GPUS = 8, FIRST_BUS = 0xc5, COMPUTE_UNITS = 2, CACHE_BYTES = 2 << 20 };

#define APU_CARVE_OUT ((size_t)512 << 20)
#define CARD_MEMORY ((size_t)24 << 30)

static fake_gpu gpus[MOST_GPUS];
static int gpu_count;
static _Thread_local int current;
static _Thread_local hip_error last_error;
static pthread_mutex_t lock;

__attribute__((constructor)) static void make_lock(void) {
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_settype(&kind, PTHREAD_MUTEX_RECURSIVE);
    pthread_mutex_init(&lock, &kind);
}

int lock_runtime(void) {
    return pthread_mutex_lock(&lock);
}

void unlock_runtime(const int *held) {
    (void)held;
    pthread_mutex_unlock(&lock);
}

bool has_fault(const char *name) {
    const char *fault = getenv("STAND_IN_FAULT");
    return fault && strcmp(fault, name) == 0;
}

__attribute__((constructor)) static void read_gpus(void) {
    const char *list = getenv("STAND_IN_GPUS");
    for (list = list ? list : "gfx1151"; *list && gpu_count < MOST_GPUS; gpu_count++) {
        fake_gpu *gpu = &gpus[gpu_count];
        for (size_t i = 0; list[i] && list[i] != ',' && i + 1 < sizeof gpu->name; i++)
            gpu->name[i] = list[i];
        memcpy(gpu->chip, gpu->name, strcspn(gpu->name, ":"));
        gpu->wave_size = strncmp(list, "gfx9", 4) == 0 || has_fault("wave64") ? 64 : 32;
        gpu->is_apu = strncmp(list, "gfx115", 6) == 0;
        gpu->memory_bytes = gpu->is_apu ? APU_CARVE_OUT : CARD_MEMORY;
        list += strcspn(list, ",");
        list += *list == ',';
    }
}

const fake_gpu *gpu_at(int ordinal) {
    return ordinal >= 0 && ordinal < gpu_count ? &gpus[ordinal] : NULL;
}

int current_gpu(void) {
    return current;
}

int runtime_version(void) {
    const char *version = getenv("STAND_IN_VERSION");
    if (version)
        return (int)strtol(version, NULL, 10);
    return STAND_IN_MAJOR == 5 ? HIP_VERSION_OF(5, 7) : HIP_VERSION_OF(6, 4);
}

hip_error fail_with(hip_error error) {
    last_error = error;
    return error;
}

void misuse(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("stand-in: ", stderr);
    /* NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): misread in a file built twice. */
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    va_end(arguments);
    abort();
}

hip_error hipGetLastError(void) {
    const hip_error error = last_error;
    last_error = HIP_SUCCESS;
    return error;
}

const char *hipGetErrorName(hip_error error) {
    switch (error) {
    case HIP_ERROR_OUT_OF_MEMORY:
        return "hipErrorOutOfMemory";
    case HIP_ERROR_NO_DEVICE:
        return "hipErrorNoDevice";
    case HIP_ERROR_NO_BINARY:
        return "hipErrorNoBinaryForGpu";
    default:
        return "hipErrorUnknown";
    }
}

hip_error hipRuntimeGetVersion(int *version) {
    *version = runtime_version();
    return HIP_SUCCESS;
}

hip_error hipInit(unsigned flags) {
    return flags       ? fail_with(HIP_ERROR_INVALID_VALUE)
           : gpu_count ? HIP_SUCCESS
                       : fail_with(HIP_ERROR_NO_DEVICE);
}

hip_error hipGetDeviceCount(int *count) {
    *count = gpu_count;
    return hipInit(0);
}

hip_error hipGetDevice(int *ordinal) {
    *ordinal = current;
    return HIP_SUCCESS;
}

hip_error hipSetDevice(int ordinal) {
    if (!gpu_at(ordinal))
        return fail_with(HIP_ERROR_INVALID_DEVICE);
    current = ordinal;
    return HIP_SUCCESS;
}

hip_error hipDeviceGetPCIBusId(char *text, int size, int ordinal) {
    snprintf(text, (size_t)size, "0000:%02x:00.0", FIRST_BUS + ordinal);
    return HIP_SUCCESS;
}

/* hipDeviceProp_t, with the fields that the plugin must not read as gaps. */
typedef struct {
    char name[256];
    size_t totalGlobalMem;
    int gap1[3];
    int warpSize;
    int gap2[14];
    int multiProcessorCount, l2CacheSize;
    int gap3[13];
    char gcnArchName[256];
    int integrated;
    int gap4[34];
} properties_5;

typedef struct {
    char name[256];
    int gap1[8];
    size_t totalGlobalMem;
    int gap2[3];
    int warpSize;
    int gap3[19];
    int multiProcessorCount;
    int gap4;
    int integrated;
    int gap5[54];
    int l2CacheSize;
    int gap6[135];
    char gcnArchName[256];
    int gap7[14];
} properties_6;

_Static_assert(sizeof(properties_5) == 792 && sizeof(properties_6) == 1472, "as in HIP's headers");

#define DEFINE_GET_PROPERTIES(function, type, knows_apus)                                          \
    hip_error function(__typeof__(type) *out, int ordinal);                                        \
    hip_error function(__typeof__(type) *out, int ordinal) {                                       \
        const fake_gpu *gpu = gpu_at(ordinal);                                                     \
        if (!gpu)                                                                                  \
            return fail_with(HIP_ERROR_INVALID_DEVICE);                                            \
        memset(out, 0x5a, sizeof *out);                                                            \
        snprintf(out->name, sizeof out->name, "Stand-in for %s", gpu->chip);                       \
        snprintf(out->gcnArchName, sizeof out->gcnArchName, "%s", gpu->name);                      \
        out->totalGlobalMem = gpu->memory_bytes;                                                   \
        out->warpSize = gpu->wave_size;                                                            \
        out->multiProcessorCount = COMPUTE_UNITS;                                                  \
        out->l2CacheSize = CACHE_BYTES;                                                            \
        out->integrated = (knows_apus) && gpu->is_apu;                                             \
        return HIP_SUCCESS;                                                                        \
    }

DEFINE_GET_PROPERTIES(hipGetDeviceProperties, properties_5, false)
#if STAND_IN_MAJOR >= 6
DEFINE_GET_PROPERTIES(hipGetDevicePropertiesR0600, properties_6, true)
#endif
