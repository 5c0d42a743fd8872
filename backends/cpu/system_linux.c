#include "backends/cpu/system.h"

#include <limits.h>
#include <omp.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { LINE_BYTES = 512, MAX_CACHES = 8, KIB = 1024, NO_LIMIT = -1 };

static FILE *open_in(const char *directory, const char *name) {
    char path[PATH_MAX];
    const int length = snprintf(path, sizeof path, "%s/%s", directory, name);
    return length > 0 && length < PATH_MAX ? fopen(path, "re") : NULL;
}

/* Copies what follows `key` and any colon, from the first line that starts with it. */
static bool read_field(const char *directory, const char *name, const char *key, char *value,
                       size_t size) {
    FILE *file = open_in(directory, name);
    if (!file)
        return false;
    char line[LINE_BYTES];
    bool found = false;
    while (!found && fgets(line, sizeof line, file))
        found = strncmp(line, key, strlen(key)) == 0;
    fclose(file);
    if (found) {
        const char *text = line + strlen(key);
        text += strspn(text, " \t:");
        snprintf(value, size, "%.*s", (int)strcspn(text, "\r\n"), text);
    }
    return found;
}

/* The number after `skip` others. NO_LIMIT for "max" or a missing one. */
static int64_t read_number(const char *directory, const char *name, const char *key, int skip) {
    char text[LINE_BYTES];
    if (!read_field(directory, name, key, text, sizeof text))
        return NO_LIMIT;
    for (char *at = text, *end = NULL;; at = end) {
        const long long number = strtoll(at, &end, 10);
        if (end == at || number < 0)
            return NO_LIMIT;
        if (skip-- == 0)
            return number;
    }
}

static int64_t tighter(int64_t a, int64_t b) {
    return a == NO_LIMIT || (b != NO_LIMIT && b < a) ? b : a;
}

static bool lists_controller(char *list, const char *controller) {
    char *rest = NULL;
    for (char *name = strtok_r(list, ",", &rest); name; name = strtok_r(NULL, ",", &rest))
        if (strcmp(name, controller) == 0)
            return true;
    return false;
}

typedef int64_t (*limit_reader)(const char *directory);

/* A limit on any ancestor applies. In a container, only the top of the path may be mounted. */
static int64_t limit_along(const char *sysroot, const char *mount, const char *group,
                           limit_reader read_limit) {
    char path[PATH_MAX];
    const int top = snprintf(path, sizeof path, "%s/sys/fs/cgroup/%s", sysroot, mount);
    if (top < 0 || top >= PATH_MAX)
        return NO_LIMIT;
    snprintf(path + top, sizeof path - (size_t)top, "%s", strstr(group, "/..") ? "" : group);
    int64_t limit = read_limit(path);
    for (char *slash = strrchr(path + top, '/'); slash; slash = strrchr(path + top, '/')) {
        *slash = '\0';
        limit = tighter(limit, read_limit(path));
    }
    return limit;
}

static int64_t cgroup_limit(const char *sysroot, const char *controller, limit_reader read_limit) {
    FILE *file = open_in(sysroot, "proc/self/cgroup");
    if (!file)
        return limit_along(sysroot, "", "", read_limit);
    int64_t limit = NO_LIMIT;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, file)) {
        /* ID:CONTROLLERS:PATH, with no controllers for version 2 */
        line[strcspn(line, "\r\n")] = '\0';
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
    fclose(file);
    return limit;
}

static int64_t read_cpu_quota(const char *directory) {
    int64_t quota = read_number(directory, "cpu.max", "", 0);
    int64_t period = read_number(directory, "cpu.max", "", 1);
    if (quota == NO_LIMIT) {
        quota = read_number(directory, "cpu.cfs_quota_us", "", 0);
        period = read_number(directory, "cpu.cfs_period_us", "", 0);
    }
    return quota > 0 && period > 0 ? (quota - 1) / period + 1 : NO_LIMIT;
}

static int64_t read_memory_limit(const char *directory) {
    return tighter(read_number(directory, "memory.max", "", 0),
                   read_number(directory, "memory.limit_in_bytes", "", 0));
}

int system_usable_cpus(const char *sysroot) {
    /* Not sched_getaffinity: with OMP_PROC_BIND, OpenMP has pinned this thread to one of them. */
    return (int)tighter(omp_get_num_procs(), cgroup_limit(sysroot, "cpu", read_cpu_quota));
}

void system_cpu_name(const char *sysroot, char *name, size_t size) {
    if (!read_field(sysroot, "proc/cpuinfo", "model name", name, size) || !*name)
        snprintf(name, size, "CPU");
}

static int64_t kib_to_bytes(int64_t kib) {
    return kib < 0 || kib > INT64_MAX / KIB ? NO_LIMIT : kib * KIB;
}

int64_t system_cache_bytes(const char *sysroot, int level) {
    int64_t largest = 0;
    for (int index = 0; index < MAX_CACHES; index++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/sys/devices/system/cpu/cpu0/cache/index%d", sysroot, index);
        const int64_t bytes = kib_to_bytes(read_number(path, "size", "", 0));
        if (bytes > largest && (level == 0 || read_number(path, "level", "", 0) == level))
            largest = bytes;
    }
    return largest;
}

static int64_t memory_figure(const char *sysroot, const char *key) {
    const int64_t bytes = kib_to_bytes(read_number(sysroot, "proc/meminfo", key, 0));
    if (bytes == NO_LIMIT)
        return NO_LIMIT;
    return tighter(bytes, cgroup_limit(sysroot, "memory", read_memory_limit));
}

int64_t system_memory_total(const char *sysroot) {
    return memory_figure(sysroot, "MemTotal");
}

int64_t system_memory_available(const char *sysroot) {
    return memory_figure(sysroot, "MemAvailable");
}

bool system_enable_amx(void) {
#ifdef SYS_arch_prctl
    enum { REQUEST_STATE_PERMISSION = 0x1023, TILE_DATA_STATE = 18 };
    return syscall(SYS_arch_prctl, REQUEST_STATE_PERMISSION, TILE_DATA_STATE) == 0;
#else
    return false;
#endif
}

/* A child would wait for ever for the pool's threads, which it does not inherit. */
static void release_thread_pool(void) {
    omp_pause_resource_all(omp_pause_soft);
}

static void register_fork_handler(void) {
    pthread_atfork(release_thread_pool, NULL, NULL);
}

void system_guard_fork(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_fork_handler);
}
