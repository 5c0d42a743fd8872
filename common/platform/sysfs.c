#include "common/platform/sysfs.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NUMBER_CAPACITY = 32, MICROWATTS_PER_MILLIWATT = 1000 };

sysfs_path sysfs_join(const char *format, ...) {
    sysfs_path path;
    va_list parts;
    va_start(parts, format);
    const int length = vsnprintf(path.text, sizeof path.text, format, parts);
    va_end(parts);
    if (length < 0 || length >= PATH_MAX)
        path.text[0] = '\0';
    return path;
}

sysfs_path sysfs_resolve(const char *path) {
    sysfs_path resolved;
    if (!realpath(path, resolved.text))
        resolved.text[0] = '\0';
    return resolved;
}

sysfs_path sysfs_read_link(const char *directory, const char *name) {
    sysfs_path target = {""};
    const sysfs_path link = sysfs_join("%s/%s", directory, name);
    if (!*directory || readlink(link.text, target.text, sizeof target.text - 1) < 0)
        target.text[0] = '\0';
    return target;
}

const char *sysfs_last_part(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool sysfs_has(const char *directory, const char *name) {
    return *directory && access(sysfs_join("%s/%s", directory, name).text, F_OK) == 0;
}

bool sysfs_read_text(const char *directory, const char *name, char *text, size_t size) {
    text[0] = '\0';
    /* A replayed tree may hold a pipe, which must not block. */
    const int flags = O_RDONLY | O_NONBLOCK | O_CLOEXEC;
    const int file = *directory ? open(sysfs_join("%s/%s", directory, name).text, flags) : -1;
    if (file < 0)
        return false;
    ssize_t length = read(file, text, size - 1);
    close(file);
    if (length <= 0)
        return false;
    while (length > 0 && isspace((unsigned char)text[length - 1]))
        length--;
    text[length] = '\0';
    return true;
}

static int64_t parse_number(const char *text) {
    if (!isdigit((unsigned char)*text))
        return SYSFS_UNKNOWN;
    char *end;
    errno = 0;
    const long long number = strtoll(text, &end, strncmp(text, "0x", 2) == 0 ? 16 : 10);
    return errno || (*end && !isspace((unsigned char)*end)) ? SYSFS_UNKNOWN : number;
}

int64_t sysfs_read_number(const char *directory, const char *name) {
    char text[NUMBER_CAPACITY];
    sysfs_read_text(directory, name, text, sizeof text);
    return parse_number(text);
}

const char *sysfs_field(const char *text, const char *key) {
    const size_t length = strlen(key);
    for (const char *line = text; *line; line += strspn(line, "\n")) {
        if (strncmp(line, key, length) == 0 && isblank((unsigned char)line[length]))
            return line + length + strspn(line + length, " \t");
        line += strcspn(line, "\n");
    }
    return "";
}

int64_t sysfs_field_number(const char *text, const char *key) {
    return parse_number(sysfs_field(text, key));
}

void sysfs_each(const char *directory, const char *prefix, sysfs_visitor *visit, void *user) {
    struct dirent **entries = NULL;
    const int count = scandir(directory, &entries, NULL, versionsort);
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (name[0] != '.' && strncmp(name, prefix, strlen(prefix)) == 0)
            visit(sysfs_join("%s/%s", directory, name).text, user);
        free(entries[i]);
    }
    free((void *)entries);
}

static void keep_first(int64_t *figure, int64_t reading, int64_t divisor) {
    if (*figure < 0 && reading >= 0)
        *figure = reading / divisor;
}

/* An MI300 has no temp1, the edge of the chip, so its hot spot stands in. */
static void read_monitor(const char *monitor, void *user) {
    kbit_device_usage *usage = user;
    keep_first(&usage->temperature_millicelsius, sysfs_read_number(monitor, "temp1_input"), 1);
    keep_first(&usage->temperature_millicelsius, sysfs_read_number(monitor, "temp2_input"), 1);
    keep_first(&usage->power_milliwatts, sysfs_read_number(monitor, "power1_average"),
               MICROWATTS_PER_MILLIWATT);
    keep_first(&usage->power_milliwatts, sysfs_read_number(monitor, "power1_input"),
               MICROWATTS_PER_MILLIWATT);
}

void sysfs_read_sensors(const char *directory, kbit_device_usage *usage) {
    char state[NUMBER_CAPACITY];
    sysfs_read_text(directory, "power/runtime_status", state, sizeof state);
    if (!*directory || strcmp(state, "suspended") == 0)
        return;
    keep_first(&usage->load_percent, sysfs_read_number(directory, "gpu_busy_percent"), 1);
    sysfs_each(sysfs_join("%s/hwmon", directory).text, "hwmon", read_monitor, usage);
}
