/* Opening a plugin's file. A failure sets the thread's error to its true reason. */
#ifndef KBIT_CORE_LOADER_H
#define KBIT_CORE_LOADER_H

#include "kbit/plugin.h"

enum { REMEDY_CAPACITY = 1024 };

typedef const kbit_plugin *plugin_entry_fn(uint32_t abi_major, uint32_t abi_minor);

/* Loads the file for good, with every symbol bound. `path` is absolute. */
kbit_status loader_open(const char *path, plugin_entry_fn **entry, char remedy[REMEDY_CAPACITY]);

/* The rest is written for each system. */

/* Refuses a file on which the system's loader would crash, hang or give a false reason. */
kbit_status loader_check_file(const char *path);

/* NULL on failure. Callers take turns. */
void *loader_open_module(const char *path);
void *loader_find_symbol(void *module, const char *name);

/* Replaces the remedy if the failure's message allows a better one. */
void loader_suggest_remedy(const char *path, const char *message, char remedy[REMEDY_CAPACITY]);

#endif
