#include "core/os/loader.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

void *loader_open_module(const char *path) {
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!module)
        kbit_set_error(KBIT_ERROR_PLUGIN, "%s", dlerror());
    return module;
}

void *loader_find_symbol(void *module, const char *name) {
    return dlsym(module, name);
}

/* The system's message begins with the file at fault, which may be a dependency. */
void loader_suggest_remedy(const char *path, const char *message, char remedy[REMEDY_CAPACITY]) {
    const char *missing = strstr(message, ": cannot open shared object file");
    const char *undefined = strstr(message, ": undefined symbol");
    if (missing)
        snprintf(remedy, REMEDY_CAPACITY,
                 "install the package that provides %.*s, or add its directory to LD_LIBRARY_PATH",
                 (int)(missing - message), message);
    else if (strstr(message, ": version `"))
        snprintf(remedy, REMEDY_CAPACITY,
                 "the plugin was built for a newer system: install a newer %.*s, or a build of the "
                 "plugin made for this system",
                 (int)strcspn(message, ":"), message);
    else if (undefined && strncmp(message, path, strlen(path)) != 0)
        snprintf(remedy, REMEDY_CAPACITY,
                 "reinstall %.*s, which the plugin needs, with the libraries of its own release",
                 (int)(undefined - message), message);
    else if (undefined)
        snprintf(remedy, REMEDY_CAPACITY,
                 "install a build of the plugin that matches this system's libraries, or rebuild "
                 "it with -Wl,--no-undefined to see what it lacks");
}
