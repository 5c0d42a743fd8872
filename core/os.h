/* What the core needs of the operating system, apart from pthreads and loading a plugin. */
#ifndef KBIT_CORE_OS_H
#define KBIT_CORE_OS_H

#include <stddef.h>

#define OS_PATH_SEPARATORS ":"
#define OS_PLUGIN_SUFFIX ".so"

/* NULL if the variable is unset, or the process is setuid. */
const char *os_variable(const char *name);

/* The absolute directory that holds libkbit; "" if it cannot be found. */
const char *os_library_directory(void);

/* An absolute path without links, to be freed; NULL with errno set. */
char *os_resolve_path(const char *path);

/* Aligned to 64 bytes; NULL when there is no memory. */
void *os_alloc(size_t bytes);
void os_free(void *pointer);

/* A monotonic clock. */
double os_seconds(void);

#endif
