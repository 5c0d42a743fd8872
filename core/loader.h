/* Opening a plugin's file. A failure sets the thread's error to its true reason. */
#ifndef KBIT_CORE_LOADER_H
#define KBIT_CORE_LOADER_H

#include "kbit/plugin.h"

enum { REMEDY_CAPACITY = 1024 };

typedef const kbit_plugin *plugin_entry_fn(uint32_t abi_major, uint32_t abi_minor);

/* Loads the file for good, with every symbol bound. `path` is absolute. */
kbit_status loader_open(const char *path, plugin_entry_fn **entry, char remedy[REMEDY_CAPACITY]);

/* Refuses a file on which the system's loader would crash, hang or give a false reason. */
kbit_status loader_check_file(const char *path);

#endif
