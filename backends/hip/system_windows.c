/* AMD's display driver installs the runtime in System32, and the HIP SDK sets HIP_PATH. */
#include "backends/hip/system.h"

#include <stdlib.h>
#include <wchar.h>
#include <windows.h>

/* Version 5 has no number in its name. */
enum { UNNUMBERED_MAJOR = 5, NEWEST_MAJOR = 16 };

typedef HMODULE opener(const wchar_t *path);

static HMODULE already_loaded(const wchar_t *name) {
    HMODULE module = NULL;
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_PIN, name, &module);
    return module;
}

static HMODULE from_folder(const wchar_t *path) {
    return LoadLibraryExW(path, NULL,
                          LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
}

/* These folders do not include the current one. */
static HMODULE from_system(const wchar_t *name) {
    return LoadLibraryExW(name, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
}

static HMODULE newest(opener *open_library, const wchar_t *root, const wchar_t *folder) {
    HMODULE module = NULL;
    for (int major = NEWEST_MAJOR; root && !module && major >= UNNUMBERED_MAJOR; major--) {
        wchar_t path[HIP_PATH_SIZE];
        const wchar_t *format =
            major > UNNUMBERED_MAJOR ? L"%ls%lsamdhip64_%d.dll" : L"%ls%lsamdhip64.dll";
        if (swprintf(path, HIP_PATH_SIZE, format, root, folder, major) > 0)
            module = open_library(path);
    }
    return module;
}

kbit_status system_open_runtime(const kbit_host *host, void **library, char path[HIP_PATH_SIZE]) {
    HMODULE module = newest(already_loaded, L"", L"");
    module = module ? module : newest(from_folder, _wgetenv(L"ROCM_PATH"), L"\\bin\\");
    module = module ? module : newest(from_folder, _wgetenv(L"HIP_PATH"), L"\\bin\\");
    module = module ? module : newest(from_system, L"", L"");
    if (!module) {
        host->set_remedy(host, "with an AMD GPU, install AMD's driver or its HIP SDK");
        return host->fail(KBIT_ERROR_NO_DEVICE,
                          "runtime missing: no amdhip64 DLL in this process, ROCM_PATH, HIP_PATH, "
                          "the program's folder or System32");
    }
    wchar_t name[HIP_PATH_SIZE] = L"";
    GetModuleFileNameW(module, name, HIP_PATH_SIZE - 1);
    if (!WideCharToMultiByte(CP_UTF8, 0, name, -1, path, HIP_PATH_SIZE, NULL, NULL))
        path[0] = '\0';
    *library = module;
    return KBIT_OK;
}

void *system_find_function(void *library, const char *name) {
    return (void *)GetProcAddress(library, name);
}

const char *system_variable(const char *name) {
    return getenv(name);
}

/* Every user may open the GPU, and only the runtime describes it. */
kbit_status system_check_access(const kbit_host *host) {
    (void)host;
    return KBIT_OK;
}

system_gpu system_describe_gpu(const kbit_host *host, const char *bus_id, const char *chip) {
    (void)host, (void)bus_id, (void)chip;
    return (system_gpu){0};
}

void system_read_usage(const kbit_host *host, const char *bus_id, kbit_device_usage *usage) {
    (void)host, (void)bus_id, (void)usage;
}
