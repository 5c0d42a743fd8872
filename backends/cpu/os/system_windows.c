/* Windows has no files to replay, so `sysroot` means nothing here. */
#include "backends/cpu/os/system.h"

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/platform/utf8_windows.h"

#define PROCESSOR_KEY L"HARDWARE\\DESCRIPTION\\System\\CentralProcessor\\0"

enum { LONGEST_NAME = 128, TILE_DATA_STATE = 18 };

int system_usable_cpus(const char *sysroot) {
    (void)sysroot;
    return omp_get_num_procs();
}

void system_cpu_name(const char *sysroot, char *name, size_t size) {
    (void)sysroot;
    wchar_t wide[LONGEST_NAME];
    DWORD bytes = sizeof wide;
    char *model = RegGetValueW(HKEY_LOCAL_MACHINE, PROCESSOR_KEY, L"ProcessorNameString",
                               RRF_RT_REG_SZ, NULL, wide, &bytes) == ERROR_SUCCESS
                      ? windows_narrow(wide)
                      : NULL;
    size_t length = model ? strlen(model) : 0;
    while (length > 0 && model[length - 1] == ' ')
        model[--length] = '\0';
    snprintf(name, size, "%s", length ? model : "CPU");
    free(model);
}

int64_t system_cache_bytes(const char *sysroot, int level) {
    (void)sysroot;
    DWORD bytes = 0;
    GetLogicalProcessorInformation(NULL, &bytes);
    SYSTEM_LOGICAL_PROCESSOR_INFORMATION *parts = bytes ? malloc(bytes) : NULL;
    const size_t count =
        parts && GetLogicalProcessorInformation(parts, &bytes) ? bytes / sizeof *parts : 0;
    int64_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        const CACHE_DESCRIPTOR *cache = &parts[i].Cache;
        if (parts[i].Relationship == RelationCache && cache->Type != CacheInstruction &&
            (!level || cache->Level == level) && cache->Size > largest)
            largest = cache->Size;
    }
    free(parts);
    return largest;
}

int64_t system_memory_total(const char *sysroot) {
    (void)sysroot;
    MEMORYSTATUSEX memory = {.dwLength = sizeof memory};
    return GlobalMemoryStatusEx(&memory) ? (int64_t)memory.ullTotalPhys : -1;
}

int64_t system_memory_available(const char *sysroot) {
    (void)sysroot;
    MEMORYSTATUSEX memory = {.dwLength = sizeof memory};
    return GlobalMemoryStatusEx(&memory) ? (int64_t)memory.ullAvailPhys : -1;
}

/* A Windows that saves the registers grants them at their first use. */
bool system_enable_amx(void) {
    return GetEnabledXStateFeatures() >> TILE_DATA_STATE & 1;
}

void system_guard_fork(void) {}
