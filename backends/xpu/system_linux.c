/* Shared libraries, and what Linux shows of why there is no device. The loader itself gives one
 * result for a missing driver, a missing GPU and a GPU that may not be opened. */
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "backends/xpu/loader.h"
#include "common/platform/device_access.h"
#include "common/platform/sysfs.h"

#define DRIVER_FILE "libze_intel_gpu.so.1"

void *xpu_open_library(const char *name, const char **problem) {
    void *library = dlopen(name, RTLD_LAZY | RTLD_LOCAL);
    *problem = library ? NULL : dlerror();
    return library;
}

void *xpu_find_symbol(void *library, const char *name) {
    return dlsym(library, name);
}

/* NULL if the driver that the loader tries first can be loaded. */
static const char *driver_problem(void) {
    const char *chosen = secure_getenv("ZE_ENABLE_ALT_DRIVERS");
    const char *names = chosen && chosen[0] ? chosen : DRIVER_FILE;
    const char *problem;
    xpu_open_library(sysfs_join("%.*s", (int)strcspn(names, ","), names).text, &problem);
    return problem;
}

/* The Intel GPU that is furthest from being usable. */
typedef struct {
    const char *sysroot;
    sysfs_path node; /* "" for none */
    int error;       /* of access to it */
} render_node;

static void inspect_node(const char *path, void *user) {
    render_node *found = user;
    if (found->error || sysfs_read_number(path, "device/vendor") != XPU_VENDOR_INTEL)
        return;
    found->node = sysfs_join("/dev/dri/%s", sysfs_last_part(path));
    found->error = device_access_error(found->sysroot, found->node.text);
}

static kbit_status explain_by_node(const kbit_host *host, const char *outcome) {
    render_node found = {.sysroot = host->sysroot};
    sysfs_each(sysfs_join("%s/sys/class/drm", host->sysroot).text, "renderD", inspect_node, &found);
    const char *node = found.node.text;
    if (!node[0]) {
        host->set_remedy(host, "with an Intel GPU, check that `lspci -k` shows i915 or xe as its "
                               "driver; a recent GPU needs a recent kernel");
        return host->fail(KBIT_ERROR_NO_DEVICE, "no Intel GPU: the kernel shows none (%s)",
                          outcome);
    }
    if (found.error) {
        host->set_remedy(host, "%s",
                         device_access_advise(host->sysroot, node, INTEL_CONTAINER_FLAGS).remedy);
        return found.error == ENOENT
                   ? host->fail(KBIT_ERROR_NO_DEVICE, "no device file: %s is missing (%s)", node,
                                outcome)
                   : host->fail(KBIT_ERROR_NO_DEVICE, "no permission to open %s (%s)", node,
                                outcome);
    }
    host->set_remedy(host, "install a newer libze-intel-gpu1, and check that ZE_AFFINITY_MASK does "
                           "not hide the GPU");
    return host->fail(KBIT_ERROR_NO_DEVICE,
                      "the Level Zero driver does not offer the GPU at %s (%s)", node, outcome);
}

kbit_status xpu_explain_absence(const kbit_host *host, ze_result_t result) {
    const xpu_name name = xpu_result_name(result);
    if (result == ZE_RESULT_SUCCESS)
        return explain_by_node(host, "the driver lists no device");
    const char *problem = driver_problem();
    if (problem) {
        host->set_remedy(host,
                         "with an Intel GPU, install its Level Zero driver (libze-intel-gpu1; "
                         "intel-opencl-icd on Debian 12, intel-level-zero on Fedora)");
        return host->fail(KBIT_ERROR_NO_DEVICE, "no Level Zero driver: %s (%s)", problem,
                          name.text);
    }
    if (result == ZE_RESULT_ERROR_UNINITIALIZED)
        return explain_by_node(host, name.text);
    host->set_remedy(
        host,
        result == ZE_RESULT_ERROR_INSUFFICIENT_PERMISSIONS
            ? "join the GPU's group, as in `sudo usermod -aG render $USER`; `kbit doctor` names it"
            : "update the Level Zero loader and Intel's driver together");
    return host->fail(KBIT_ERROR_NO_DEVICE, "Level Zero did not start: %s", name.text);
}
