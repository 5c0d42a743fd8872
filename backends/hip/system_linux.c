#include "backends/hip/system.h"

#include <dlfcn.h>
#include <glob.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/platform/amd_sysfs.h"
#include "common/platform/device_access.h"

#define LIBRARY "libamdhip64"
/* PyTorch's wheels either hold the runtime or depend on ROCm's own. */
#define PIP_PACKAGES "{torch,_rocm_sdk_core}/lib"
#define PIP_FOLDER "lib/python3*/site-packages/" PIP_PACKAGES

/* The loader cannot list its path, so it is asked for each major version. */
enum { OLDEST_MAJOR = 5, NEWEST_MAJOR = 16, TEXT_SIZE = 640 };

typedef struct {
    const kbit_host *host;
    void *library;
    char failure[TEXT_SIZE]; /* of the first file that is there but does not load */
} search;

const char *system_variable(const char *name) {
    return secure_getenv(name);
}

void *system_find_function(void *library, const char *name) {
    return dlsym(library, name);
}

/* Wheels may rename the library to libamdhip64-HASH.so. */
static int find_loaded(struct dl_phdr_info *module, size_t size, void *name) {
    (void)size;
    if (strncmp(sysfs_last_part(module->dlpi_name), LIBRARY, strlen(LIBRARY)) != 0)
        return 0;
    *(sysfs_path *)name = sysfs_join("%s", module->dlpi_name);
    return 1;
}

static bool try_file(search *s, const char *name) {
    s->library = dlopen(name, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    const char *error = s->library ? NULL : dlerror();
    const bool absent = error && strncmp(error, name, strlen(name)) == 0 &&
                        strstr(error, "cannot open shared object file") && !strchr(name, '/');
    if (error && !absent) {
        s->host->log(s->host, KBIT_LOG_INFO, "cannot load %s: %s", name, error);
        if (!s->failure[0])
            snprintf(s->failure, sizeof s->failure, "%s cannot be loaded: %s", name, error);
    }
    return s->library != NULL;
}

static int newest_first(const void *a, const void *b) {
    return strverscmp(*(char *const *)b, *(char *const *)a);
}

/* `root` is a plain path, and `folders` a pattern below it. */
static bool try_folders(search *s, const char *root, const char *folders) {
    char escaped[PATH_MAX] = "";
    if (!root || !*root || strlen(root) >= sizeof escaped / 2)
        return false;
    for (char *end = escaped; *root; *end++ = *root++)
        if (strchr("*?[]{}\\", *root))
            *end++ = '\\';
    glob_t found = {0};
    if (glob(sysfs_join("%s/%s/" LIBRARY ".so{,.[0-9]*}", escaped, folders).text,
             GLOB_BRACE | GLOB_NOSORT, NULL, &found) == 0)
        qsort(found.gl_pathv, found.gl_pathc, sizeof *found.gl_pathv, newest_first);
    for (size_t i = 0; i < found.gl_pathc && !s->library; i++)
        try_file(s, found.gl_pathv[i]);
    globfree(&found);
    return s->library != NULL;
}

static bool try_loader_path(search *s) {
    for (int major = NEWEST_MAJOR; major >= OLDEST_MAJOR; major--)
        if (try_file(s, sysfs_join(LIBRARY ".so.%d", major).text))
            return true;
    return try_file(s, LIBRARY ".so");
}

/* In a wheel this plugin lies two folders below site-packages. The PyTorch there will load its own
 * runtime whatever the variables say, and two copies do not know each other's pointers. */
static bool try_neighbors(search *s) {
    Dl_info self;
    if (!dladdr(LIBRARY, &self))
        return false;
    const int folder_length = (int)(sysfs_last_part(self.dli_fname) - self.dli_fname);
    const sysfs_path packages = sysfs_join("%.*s../..", folder_length, self.dli_fname);
    return try_folders(s, sysfs_resolve(packages.text).text, PIP_PACKAGES);
}

static bool try_installs(search *s) {
    return try_neighbors(s) || try_folders(s, system_variable("ROCM_PATH"), "{lib,lib64,.}") ||
           try_folders(s, system_variable("HIP_PATH"), "{lib,lib64,.}") || try_loader_path(s) ||
           try_folders(s, "/opt", "rocm/lib") ||
           try_folders(s, "/opt", "{rocm-*,rocm/core*}/lib") ||
           try_folders(s, system_variable("VIRTUAL_ENV"), PIP_FOLDER) ||
           try_folders(s, system_variable("CONDA_PREFIX"), "{lib," PIP_FOLDER "}") ||
           try_folders(s, system_variable("HOME"), ".local/" PIP_FOLDER);
}

static bool has_path(const kbit_host *host, const char *path) {
    return access(sysfs_join("%s%s", host->sysroot, path).text, F_OK) == 0;
}

static const char *shown(const char *variable) {
    const char *value = system_variable(variable);
    return value && *value ? value : "unset";
}

static kbit_status explain_missing_runtime(const search *s, bool has_driver) {
    const kbit_host *host = s->host;
    if (s->failure[0]) {
        host->set_remedy(host, "install what the message names, or point ROCM_PATH at a whole "
                               "ROCm install, as in `export ROCM_PATH=/opt/rocm`");
        return host->fail(KBIT_ERROR_NO_DEVICE, "runtime broken: %s", s->failure);
    }
    host->set_remedy(host, "install ROCm's HIP runtime (`sudo apt install hip-runtime-amd` from "
                           "AMD's repository), or `export ROCM_PATH=` the folder that has it");
    return host->fail(
        KBIT_ERROR_NO_DEVICE,
        "%sruntime missing: no " LIBRARY ".so in this process, ROCM_PATH (%.150s), "
        "HIP_PATH (%.150s), the loader's path, /opt/rocm*, or the pip packages of PyTorch and ROCm",
        has_driver ? "GPU present, " : "", shown("ROCM_PATH"), shown("HIP_PATH"));
}

kbit_status system_open_runtime(const kbit_host *host, void **library, char path[HIP_PATH_SIZE]) {
    search s = {.host = host};
    sysfs_path loaded;
    if (!dl_iterate_phdr(find_loaded, &loaded) || !try_file(&s, loaded.text)) {
        /* Loading the runtime takes far longer than looking for its driver. WSL's is dxg. */
        const bool has_driver = has_path(host, "/sys/class/kfd") || has_path(host, "/dev/kfd");
        if (!has_driver && !has_path(host, "/dev/dxg")) {
            host->set_remedy(host, "with an AMD GPU, load its driver: `sudo modprobe amdgpu`");
            return host->fail(KBIT_ERROR_NO_DEVICE,
                              "no AMD GPU: neither /dev/kfd nor /sys/class/kfd exists");
        }
        if (!try_installs(&s))
            return explain_missing_runtime(&s, has_driver);
    }
    if (s.failure[0])
        host->log(host, KBIT_LOG_WARN, "using another HIP runtime, since %s", s.failure);
    struct link_map *map = NULL;
    snprintf(path, HIP_PATH_SIZE, "%s",
             dlinfo(s.library, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : LIBRARY);
    *library = s.library;
    return KBIT_OK;
}

static kbit_status refuse_access(const kbit_host *host, const char *file) {
    const access_advice advice = device_access_advise(host->sysroot, file, AMD_CONTAINER_FLAGS);
    host->set_remedy(host, "%s", advice.remedy);
    return host->fail(KBIT_ERROR_NO_DEVICE, "runtime present, GPU inaccessible: %s %s", file,
                      advice.reason);
}

kbit_status system_check_access(const kbit_host *host) {
    if (device_access_error(host->sysroot, "/dev/kfd"))
        return has_path(host, "/dev/dxg") ? KBIT_OK : refuse_access(host, "/dev/kfd");
    amd_gpu *gpus;
    const int count = amd_gpu_list(host->sysroot, &gpus);
    sysfs_path closed = {"/dev/dri"};
    bool any_open = !count && has_path(host, closed.text);
    for (int i = 0; i < count && !any_open; i++) {
        closed = sysfs_join("/dev/dri/renderD%d", (int)gpus[i].render_minor);
        any_open = !device_access_error(host->sysroot, closed.text);
    }
    free(gpus);
    return any_open ? KBIT_OK : refuse_access(host, closed.text);
}

system_gpu system_describe_gpu(const kbit_host *host, const char *bus_id, const char *chip) {
    amd_gpu gpu;
    if (!amd_gpu_find(host->sysroot, bus_id, &gpu))
        return (system_gpu){.unified = amd_arch_is_unified(chip)};
    /* The chip's name is only the last resort, since HSA_OVERRIDE_GFX_VERSION changes it. */
    const bool unified = gpu.unified || (!gpu.arch[0] && amd_arch_is_unified(chip));
    const int64_t larger = gpu.gtt_total > gpu.vram_total ? gpu.gtt_total : gpu.vram_total;
    const bool whole = unified && gpu.partitions <= 1 && larger > 0;
    system_gpu facts = {.unified = unified, .shared_bytes = whole ? (uint64_t)larger : 0};
    memcpy(facts.chip, gpu.arch, sizeof facts.chip);
    return facts;
}

void system_read_usage(const kbit_host *host, const char *bus_id, kbit_device_usage *usage) {
    amd_gpu gpu;
    if (amd_gpu_find(host->sysroot, bus_id, &gpu))
        amd_gpu_read_usage(&gpu, usage);
}
