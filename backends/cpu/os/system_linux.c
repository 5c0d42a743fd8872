#include "backends/cpu/os/system.h"

#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "backends/cpu/os/arm_core_name.h"
#include "common/platform/sysfs.h"

enum { SHORT_TEXT = 64, KIB = 1024 };

static int64_t tighter(int64_t a, int64_t b) {
    return a == SYSFS_UNKNOWN || (b != SYSFS_UNKNOWN && b < a) ? b : a;
}

static bool lists_controller(char *list, const char *controller) {
    char *rest = NULL;
    for (char *name = strtok_r(list, ",", &rest); name; name = strtok_r(NULL, ",", &rest))
        if (strcmp(name, controller) == 0)
            return true;
    return false;
}

/* Gives SYSFS_UNKNOWN for no limit. */
typedef int64_t (*limit_reader)(const char *directory);

/* A limit on any ancestor applies. In a container, only the top of the path may be mounted. */
static int64_t limit_along(const char *sysroot, const char *mount, const char *group,
                           limit_reader read_limit) {
    const sysfs_path top = sysfs_join("%s/sys/fs/cgroup/%s", sysroot, mount);
    sysfs_path path = sysfs_join("%s%s", top.text, strstr(group, "/..") ? "" : group);
    if (!*path.text)
        return SYSFS_UNKNOWN;
    char *below = path.text + strlen(top.text);
    int64_t limit = read_limit(path.text);
    for (char *slash = strrchr(below, '/'); slash; slash = strrchr(below, '/')) {
        *slash = '\0';
        limit = tighter(limit, read_limit(path.text));
    }
    return limit;
}

static int64_t cgroup_limit(const char *sysroot, const char *controller, limit_reader read_limit) {
    char text[SYSFS_PAGE];
    if (!sysfs_read_text(sysfs_join("%s/proc/self", sysroot).text, "cgroup", text, sizeof text))
        return limit_along(sysroot, "", "", read_limit);
    int64_t limit = SYSFS_UNKNOWN;
    char *rest = NULL;
    for (char *line = strtok_r(text, "\r\n", &rest); line; line = strtok_r(NULL, "\r\n", &rest)) {
        /* ID:CONTROLLERS:PATH, with no controllers for version 2 */
        char *controllers = strchr(line, ':');
        char *group = controllers ? strchr(++controllers, ':') : NULL;
        if (!group)
            continue;
        *group++ = '\0';
        if (!*controllers)
            limit = tighter(limit, limit_along(sysroot, "", group, read_limit));
        else if (lists_controller(controllers, controller))
            limit = tighter(limit, limit_along(sysroot, controller, group, read_limit));
    }
    return limit;
}

static int64_t read_cpu_quota(const char *directory) {
    int64_t quota = sysfs_read_number(directory, "cpu.cfs_quota_us");
    int64_t period = sysfs_read_number(directory, "cpu.cfs_period_us");
    char text[SHORT_TEXT];
    if (sysfs_read_text(directory, "cpu.max", text, sizeof text)) {
        char *rest = NULL;
        quota = strtoll(text, &rest, 10);
        period = strtoll(rest, NULL, 10);
    }
    return quota > 0 && period > 0 ? (quota - 1) / period + 1 : SYSFS_UNKNOWN;
}

static int64_t read_memory_limit(const char *directory) {
    return tighter(sysfs_read_number(directory, "memory.max"),
                   sysfs_read_number(directory, "memory.limit_in_bytes"));
}

int system_usable_cpus(const char *sysroot) {
    /* Not sched_getaffinity: with OMP_PROC_BIND, OpenMP has pinned this thread to one of them. */
    return (int)tighter(omp_get_num_procs(), cgroup_limit(sysroot, "cpu", read_cpu_quota));
}

static long hexadecimal_field(const char *text, const char *key) {
    const char *value = sysfs_field(text, key);
    return strtol(value + strspn(value, ": "), NULL, 16);
}

void system_cpu_name(const char *sysroot, char *name, size_t size) {
    char text[SYSFS_PAGE];
    sysfs_read_text(sysfs_join("%s/proc", sysroot).text, "cpuinfo", text, sizeof text);
    const char *model = sysfs_field(text, "model name");
    model += strspn(model, ": ");
    const long implementer = hexadecimal_field(text, "CPU implementer");
    if (*model && *model != '\n')
        snprintf(name, size, "%.*s", (int)strcspn(model, "\r\n"), model);
    else if (implementer > 0)
        arm_core_name(implementer, hexadecimal_field(text, "CPU part"), name, size);
    else
        snprintf(name, size, "CPU");
}

static int64_t kib_to_bytes(int64_t kib) {
    return kib < 0 || kib > INT64_MAX / KIB ? SYSFS_UNKNOWN : kib * KIB;
}

typedef struct {
    int level;
    int64_t largest;
} cache_search;

static void visit_cache(const char *path, void *user) {
    cache_search *search = user;
    char size[SHORT_TEXT]; /* such as "512K" */
    sysfs_read_text(path, "size", size, sizeof size);
    const int64_t bytes = kib_to_bytes(strtoll(size, NULL, 10));
    if (bytes > search->largest &&
        (!search->level || sysfs_read_number(path, "level") == search->level))
        search->largest = bytes;
}

int64_t system_cache_bytes(const char *sysroot, int level) {
    cache_search search = {level, 0};
    sysfs_each(sysfs_join("%s/sys/devices/system/cpu/cpu0/cache", sysroot).text, "index",
               visit_cache, &search);
    return search.largest;
}

static int64_t memory_figure(const char *sysroot, const char *key) {
    char text[SYSFS_PAGE];
    sysfs_read_text(sysfs_join("%s/proc", sysroot).text, "meminfo", text, sizeof text);
    const int64_t bytes = kib_to_bytes(sysfs_field_number(text, key));
    if (bytes == SYSFS_UNKNOWN)
        return SYSFS_UNKNOWN;
    return tighter(bytes, cgroup_limit(sysroot, "memory", read_memory_limit));
}

int64_t system_memory_total(const char *sysroot) {
    return memory_figure(sysroot, "MemTotal:");
}

int64_t system_memory_available(const char *sysroot) {
    return memory_figure(sysroot, "MemAvailable:");
}

bool system_enable_amx(void) {
#ifdef SYS_arch_prctl
    enum { REQUEST_STATE_PERMISSION = 0x1023, TILE_DATA_STATE = 18 };
    return syscall(SYS_arch_prctl, REQUEST_STATE_PERMISSION, TILE_DATA_STATE) == 0;
#else
    return false;
#endif
}

/* Looked up, since the runtime that older PyTorch loads lacks it, and the plugin must load there.
 */
static int (*pause_resources)(omp_pause_resource_t);

/* A child would wait for ever for the pool's threads, which it does not inherit. */
static void release_thread_pool(void) {
    pause_resources(omp_pause_soft);
}

static void register_fork_handler(void) {
    *(void **)&pause_resources = dlsym(RTLD_DEFAULT, "omp_pause_resource_all");
    if (pause_resources)
        pthread_atfork(release_thread_pool, NULL, NULL);
}

void system_guard_fork(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_fork_handler);
}
