/* A libcuda.so.1 that has a version and no GPU: as much as the CUDA runtime asks of a driver before
 * it gives up. FAKE_CUDA_VERSION is 12040 for CUDA 12.4; FAKE_CUDA_INIT is what cuInit returns. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { CUDA_SUCCESS = 0, SYMBOL_FOUND = 0, SYMBOL_NOT_FOUND = 1 };

int cuInit(unsigned flags);
int cuDriverGetVersion(int *version);
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found);

static int setting(const char *name) {
    const char *value = getenv(name);
    return value ? (int)strtol(value, NULL, 10) : 0;
}

int cuInit(unsigned flags) {
    (void)flags;
    return setting("FAKE_CUDA_INIT");
}

int cuDriverGetVersion(int *version) {
    *version = setting("FAKE_CUDA_VERSION");
    return CUDA_SUCCESS;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                        int *found) {
    (void)version, (void)flags;
    *function = strcmp(name, "cuInit") == 0               ? (void *)cuInit
                : strcmp(name, "cuDriverGetVersion") == 0 ? (void *)cuDriverGetVersion
                : strcmp(name, "cuGetProcAddress") == 0   ? (void *)cuGetProcAddress_v2
                                                          : NULL;
    if (found)
        *found = *function ? SYMBOL_FOUND : SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
