/* What the core needs of the operating system, apart from pthreads and loading a plugin. */
#ifndef KBIT_CORE_OS_H
#define KBIT_CORE_OS_H

#include "kbit/base.h"

extern const char os_plugin_suffix[];
extern const char os_directory_separator;

/* NULL if the variable is unset, or the process is setuid. */
const char *os_variable(const char *name);

/* kbit's folder in the user's cache, to be freed; "" if there is none, and NULL without memory. */
char *os_cache_folder(void);

/* The absolute directory that holds libkbit; "" if it cannot be found. */
const char *os_library_directory(void);

/* Takes the next entry of a list like PATH, which it cuts up. NULL at the end. Unlike in PATH, an
 * empty entry does not stand for the current directory, and is passed over. */
char *os_next_path(char **list);

/* `directory` is absolute and without links. */
typedef kbit_status os_file_visitor(void *user, const char *directory, const char *name);

enum { OS_REASON_CAPACITY = 512 };

/* Stops at a visit that fails. If the directory cannot be listed, it succeeds and sets `reason`. */
kbit_status os_each_file(const char *path, os_file_visitor *visit, void *user,
                         char reason[OS_REASON_CAPACITY]);

/* Aligned to 64 bytes; NULL when there is no memory. */
void *os_alloc(size_t bytes);
void os_free(void *pointer);

/* A monotonic clock. */
double os_seconds(void);

#endif
