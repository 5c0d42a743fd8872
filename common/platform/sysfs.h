/* Small files in sysfs and procfs. Any of them may be missing, unreadable or malformed. */
#ifndef KBIT_COMMON_SYSFS_H
#define KBIT_COMMON_SYSFS_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kbit/context.h"

enum { SYSFS_UNKNOWN = -1, SYSFS_PAGE = 4096 };

/* Returned by value, so that `sysfs_join(...).text` can be an argument. "" names no file. */
typedef struct {
    char text[PATH_MAX];
} sysfs_path;

/* "" if the result is too long. */
sysfs_path sysfs_join(const char *format, ...) KBIT_PRINTF(1);

/* Without links; "" if it does not exist. */
sysfs_path sysfs_resolve(const char *path);

/* Where a link points; "" if it is none. */
sysfs_path sysfs_read_link(const char *directory, const char *name);

const char *sysfs_last_part(const char *path);

bool sysfs_has(const char *directory, const char *name);

/* The start of the file, without the white space at its end. On failure, "" and false. */
bool sysfs_read_text(const char *directory, const char *name, char *text, size_t size);

/* A file's one number, decimal or with 0x. SYSFS_UNKNOWN for anything else, or a negative one. */
int64_t sysfs_read_number(const char *directory, const char *name);

/* What follows `key` and its blanks on the first line that starts with them; "" if none does. */
const char *sysfs_field(const char *text, const char *key);

/* That field's number, or SYSFS_UNKNOWN. */
int64_t sysfs_field_number(const char *text, const char *key);

typedef void sysfs_visitor(const char *path, void *user);

/* Visits the entries whose names start with `prefix`. Numbers sort as numbers: 2 is before 10. */
void sysfs_each(const char *directory, const char *prefix, sysfs_visitor *visit, void *user);

/* Sets those of a PCI device's load, temperature and power that are still negative and can be read.
 * A sleeping device has none, since a reading would wake it. */
void sysfs_read_sensors(const char *directory, kbit_device_usage *usage);

#endif
