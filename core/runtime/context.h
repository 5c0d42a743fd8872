#ifndef KBIT_CORE_CONTEXT_H
#define KBIT_CORE_CONTEXT_H

#include <pthread.h>
#include <stdarg.h>

#include "core/error.h"
#include "core/os/loader.h"
#include "core/structs.h"
#include "core/text.h"

enum { MOST_THREADS = 4096 };

/* One file. The fields from `state` on are written once, under the context's lock. */
typedef struct plugin_file {
    PADDED(kbit_host) host; /* first, so that the host's functions can find the rest */
    kbit_context *context;
    char name[WORD_CAPACITY];
    char *path;

    kbit_plugin_state state;       /* never shadowed: that depends on the other files */
    char reason[MESSAGE_CAPACITY]; /* when ready, the reason of the files that it shadows */
    char remedy[REMEDY_CAPACITY];
    kbit_plugin table;
    void *instance;
    kbit_device *devices;
    int32_t device_count;
} plugin_file;

struct kbit_context {
    kbit_context_options options; /* it owns the strings, and none is NULL */
    const char *backend_source;   /* the variable or option that gave options.backend */
    char searched[MESSAGE_CAPACITY / 2];
    plugin_file *plugins; /* in search order */
    int plugin_count;
    pthread_mutex_t lock;
};

/* settings.c: fills in context->options from the caller's, the variables and the defaults. */
kbit_status settings_resolve(kbit_context *context, const kbit_context_options *given);
void settings_release(kbit_context *context);

/* discovery.c: fills in each plugin's name and path. */
kbit_status discover_plugins(kbit_context *context);

/* plugins.c: loads and starts the file if that has not been tried. True if it has a device. */
bool plugin_start(plugin_file *plugin);
void plugin_stop(plugin_file *plugin);

/* log.c */
void context_log(const kbit_context *context, kbit_log_level level, const char *format, ...)
    KBIT_PRINTF(3);
void context_log_list(const kbit_context *context, kbit_log_level level, const char *format,
                      va_list arguments);

#endif
