/* libltdl binds lazily, so that a missing function kills the process at its first call, and it
 * reports every failure as "file not found". So kbit gives it a loader of its own, which answers
 * only kbit's requests: a host that also uses libltdl sees no change. */
#include "core/os/loader.h"

#include <ltdl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/error.h"

#define ENTRY_SYMBOL "kbit_plugin_entry"

typedef struct {
    const char *path;
    bool failed;
} open_attempt;

static pthread_mutex_t ltdl_lock = PTHREAD_MUTEX_INITIALIZER; /* libltdl is not thread-safe */
static _Thread_local open_attempt *attempt;

/* Stands for a module that failed: on NULL, libltdl would go on to its lazy loader. */
static char failed_module;

static lt_module open_module(lt_user_data data, const char *path, lt_dladvise advice) {
    (void)data, (void)path, (void)advice;
    open_attempt *current = attempt;
    if (!current)
        return NULL;
    attempt = NULL; /* the plugin's constructors may use libltdl themselves */
    void *module = loader_open_module(current->path);
    if (module)
        return module;
    current->failed = true;
    return &failed_module;
}

/* A plugin may have started threads or registered exit handlers, so none is ever unloaded. */
static int keep_module(lt_user_data data, lt_module module) {
    (void)data;
    (void)module;
    return 0;
}

static void *find_symbol(lt_user_data data, lt_module module, const char *name) {
    (void)data;
    return module == &failed_module ? NULL : loader_find_symbol(module, name);
}

static kbit_status start_ltdl(void) {
    static lt_dlvtable *loader; /* libltdl owns it, and expects it to come from malloc */
    if (loader)
        return KBIT_OK;
    if (lt_dlinit() != 0)
        return FAIL(KBIT_ERROR_PLUGIN, "libltdl did not start: %s", lt_dlerror());
    loader = malloc(sizeof *loader);
    if (loader) {
        *loader = (lt_dlvtable){.name = "kbit",
                                .module_open = open_module,
                                .module_close = keep_module,
                                .find_sym = find_symbol,
                                .priority = LT_DLLOADER_PREPEND};
        if (lt_dlloader_add(loader) == 0)
            return KBIT_OK;
    }
    free(loader);
    loader = NULL;
    lt_dlexit();
    return OUT_OF_MEMORY();
}

static kbit_status open_locked(const char *path, plugin_entry_fn **entry) {
    TRY(start_ltdl());
    open_attempt current = {.path = path};
    attempt = &current;
    lt_dlhandle handle = lt_dlopen(path);
    attempt = NULL;
    if (current.failed) {
        if (handle)
            lt_dlclose(handle);
        return KBIT_ERROR_PLUGIN;
    }
    if (!handle)
        return FAIL(KBIT_ERROR_PLUGIN, "libltdl cannot open %s: %s", path, lt_dlerror());
    void *symbol = lt_dlsym(handle, ENTRY_SYMBOL);
    if (!symbol)
        return FAIL(KBIT_ERROR_PLUGIN, "%s is not a kbit plugin: it does not export " ENTRY_SYMBOL,
                    path);
    memcpy(entry, &symbol, sizeof *entry);
    return KBIT_OK;
}

kbit_status loader_open(const char *path, plugin_entry_fn **entry, char remedy[REMEDY_CAPACITY]) {
    kbit_status status = loader_check_file(path);
    if (status == KBIT_OK) {
        pthread_mutex_lock(&ltdl_lock);
        status = open_locked(path, entry);
        pthread_mutex_unlock(&ltdl_lock);
    }
    if (status == KBIT_OK)
        return KBIT_OK;
    snprintf(remedy, REMEDY_CAPACITY,
             "install a readable build of the plugin for this machine, or remove %s", path);
    loader_suggest_remedy(path, kbit_last_error(), remedy);
    if (!strstr(kbit_last_error(), path))
        kbit_set_error(status, "%s: %s", path, kbit_last_error());
    return status;
}
