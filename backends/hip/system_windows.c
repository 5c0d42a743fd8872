/* AMD's display driver installs the runtime in System32, and the HIP SDK sets HIP_PATH. */
#include "backends/hip/system.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/platform/amd_arch.h"
#include "common/platform/dxgi_windows.h"
#include "common/platform/utf8_windows.h"

/* Version 5 has no number in its name. */
enum { UNNUMBERED_MAJOR = 5, NEWEST_MAJOR = 16 };
enum { AMD_VENDOR_ID = 0x1002, TEXT_SIZE = 1024 };

typedef struct {
    const kbit_host *host;
    const char *root; /* of the install that is being tried */
    HMODULE module;
    char failure[TEXT_SIZE]; /* of the first file that is there but does not load */
} search;

typedef void attempt(search *s, const char *name);

static void try_loaded(search *s, const char *name) {
    GetModuleHandleExA(GET_MODULE_HANDLE_EX_FLAG_PIN, name, &s->module);
}

static void try_file(search *s, const char *label, const wchar_t *file, DWORD flags) {
    s->module = LoadLibraryExW(file, NULL, flags);
    if (s->module)
        return;
    const DWORD error = GetLastError();
    /* The error is the same for a file that is absent and for one that needs an absent DLL. */
    HMODULE data = LoadLibraryExW(file, NULL, flags | LOAD_LIBRARY_AS_DATAFILE);
    if (data)
        FreeLibrary(data);
    if ((data || error != ERROR_MOD_NOT_FOUND) && !s->failure[0])
        snprintf(s->failure, sizeof s->failure, "%.400s cannot be loaded: %s", label,
                 error == ERROR_MOD_NOT_FOUND ? "a DLL that it needs is missing"
                                              : windows_error(error).text);
}

static void try_install(search *s, const char *name) {
    char *path;
    if (!s->root || !*s->root || asprintf(&path, "%s\\bin\\%s", s->root, name) < 0)
        return;
    wchar_t *wide = windows_path(path);
    if (wide)
        try_file(s, path, wide,
                 LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
    free(wide);
    free(path);
}

/* These folders do not include the current one. */
static void try_system(search *s, const char *name) {
    wchar_t *wide = windows_widen(name);
    if (wide)
        try_file(s, name, wide, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
    free(wide);
}

static void try_versions(search *s, attempt *try_name, const char *root) {
    s->root = root;
    for (int major = NEWEST_MAJOR; !s->module && major >= UNNUMBERED_MAJOR; major--) {
        char name[sizeof "amdhip64_NN.dll"] = "amdhip64.dll";
        if (major > UNNUMBERED_MAJOR)
            snprintf(name, sizeof name, "amdhip64_%d.dll", major);
        try_name(s, name);
    }
}

static const char *shown(const char *variable) {
    const char *value = system_variable(variable);
    return value && *value ? value : "unset";
}

static kbit_status explain_missing_runtime(const search *s) {
    const kbit_host *host = s->host;
    host->set_remedy(host, "with an AMD GPU, install AMD's graphics driver or its HIP SDK, or set "
                           "HIP_PATH to the folder whose bin folder has the runtime");
    if (s->failure[0])
        return host->fail(KBIT_ERROR_NO_DEVICE, "runtime broken: %s", s->failure);
    return host->fail(KBIT_ERROR_NO_DEVICE,
                      "runtime missing: no amdhip64 DLL in this process, ROCM_PATH (%.150s), "
                      "HIP_PATH (%.150s), the program's folder or System32",
                      shown("ROCM_PATH"), shown("HIP_PATH"));
}

kbit_status system_open_runtime(const kbit_host *host, void **library, char path[HIP_PATH_SIZE]) {
    search s = {.host = host};
    DWORD mode = 0;
    SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode); /* or a bad DLL opens a dialog */
    try_versions(&s, try_loaded, NULL);
    try_versions(&s, try_install, system_variable("ROCM_PATH"));
    try_versions(&s, try_install, system_variable("HIP_PATH"));
    try_versions(&s, try_system, NULL);
    SetThreadErrorMode(mode, NULL);
    if (!s.module)
        return explain_missing_runtime(&s);
    if (s.failure[0])
        host->log(host, KBIT_LOG_WARN, "using another HIP runtime, since %s", s.failure);
    char *loaded = windows_module_path(s.module);
    snprintf(path, HIP_PATH_SIZE, "%s", loaded ? loaded : "amdhip64");
    free(loaded);
    *library = s.module;
    return KBIT_OK;
}

void *system_find_function(void *library, const char *name) {
    return (void *)GetProcAddress(library, name);
}

const char *system_variable(const char *name) {
    return windows_variable(name);
}

/* Every user may open the GPU. */
kbit_status system_check_access(const kbit_host *host) {
    (void)host;
    return KBIT_OK;
}

/* DXGI gives no address, and a machine has one APU. */
system_gpu system_describe_gpu(const kbit_host *host, const char *bus_id, const char *chip) {
    (void)host, (void)bus_id;
    system_gpu gpu = {.unified = amd_arch_is_unified(chip)};
    dxgi_gpu adapters[DXGI_MOST_GPUS];
    const int count = gpu.unified ? dxgi_list_gpus(adapters) : 0;
    for (int i = 0; i < count; i++)
        if (adapters[i].vendor_id == AMD_VENDOR_ID && adapters[i].kind == DXGI_KIND_UNIFIED)
            gpu.shared_bytes = (uint64_t)dxgi_larger_pool(&adapters[i]);
    return gpu;
}

/* Only the runtime can tell. */
void system_read_usage(const kbit_host *host, const char *bus_id, kbit_device_usage *usage) {
    (void)host, (void)bus_id, (void)usage;
}
