/* Borrows the demangler that Windows has for its own compiler's names, or else that of mingw-w64's
 * C++ library if it lies beside the command. */
#include <string.h>
#include <windows.h>

#include "cli/doctor/doctor.h"

enum { LONGEST_NAME = 4096 };

typedef DWORD WINAPI undecorator(const char *symbol, char *name, DWORD size, DWORD flags);
typedef char *demangler(const char *symbol, char *buffer, size_t *length, int *status);

static void *borrow(const wchar_t *library, const char *function) {
    HMODULE module = LoadLibraryExW(library, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
    return module ? (void *)GetProcAddress(module, function) : NULL;
}

char *demangle(const char *symbol) {
    if (symbol[0] == '?') {
        undecorator *undecorate = (undecorator *)borrow(L"dbghelp.dll", "UnDecorateSymbolName");
        char name[LONGEST_NAME];
        return undecorate && undecorate(symbol, name, sizeof name, 0) ? strdup(name) : NULL;
    }
    if (strncmp(symbol, "_Z", 2) != 0)
        return NULL;
    demangler *function = (demangler *)borrow(L"libstdc++-6.dll", "__cxa_demangle");
    /* That library may have another heap, so its copy is left to it. */
    const char *name = function ? function(symbol, NULL, NULL, NULL) : NULL;
    return name ? strdup(name) : NULL;
}
