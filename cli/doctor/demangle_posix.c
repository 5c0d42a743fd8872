/* Borrows the demangler of the system's C++ library, so that the command need not link one. */
#include <dlfcn.h>
#include <string.h>

#include "cli/doctor/doctor.h"

typedef char *demangler(const char *symbol, char *buffer, size_t *length, int *status);

char *demangle(const char *symbol) {
    static const char *const libraries[] = {"libstdc++.so.6", "libc++abi.so.1", NULL};
    if (strncmp(symbol, "_Z", 2) != 0)
        return NULL;
    for (const char *const *name = libraries; *name; name++) {
        void *library = dlopen(*name, RTLD_LAZY | RTLD_LOCAL);
        void *address = library ? dlsym(library, "__cxa_demangle") : NULL;
        if (address) {
            demangler *function;
            memcpy(&function, &address, sizeof function);
            return function(symbol, NULL, NULL, NULL);
        }
    }
    return NULL;
}
