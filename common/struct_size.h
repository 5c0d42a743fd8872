/* Structs that begin with struct_size, as callers and plugins of any minor version pass them. Both
 * libraries compile this, so they follow one rule. */
#ifndef KBIT_COMMON_STRUCT_SIZE_H
#define KBIT_COMMON_STRUCT_SIZE_H

#include <stdbool.h>

#include "kbit/base.h"

/* Past this, a struct_size or a stride is taken for garbage. */
enum { LARGEST_STRUCT = 4096 };

/* Copies the caller's struct into a zeroed one of `known` bytes. `name` is the parameter's. */
kbit_status struct_read(void *zeroed, size_t known, const void *given, const char *name);

/* Refuses an output struct that is NULL or has no plausible struct_size. */
kbit_status struct_check_size(const void *given, const char *name);

/* Fills the caller's struct up to its struct_size, with zeros past the `known` bytes. */
kbit_status struct_write(void *given, const void *source, size_t known, const char *name);

/* Copies a plugin's table into a zeroed one. Slots that this core does not know are dropped. */
void table_read(void *zeroed, size_t known, const void *table);

bool is_zero(const void *bytes, size_t from, size_t to);

#endif
