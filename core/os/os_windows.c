#include "core/os/os.h"

#include <malloc.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/platform/utf8_windows.h"
#include "core/error.h"

enum { CACHE_LINE = 64 };

const char os_plugin_suffix[] = ".dll";
const char os_directory_separator = '\\';

static const char *library_directory = "";

/* It also pins libkbit, since libltdl keeps pointers to the loader in it. */
static BOOL CALLBACK find_library_directory(INIT_ONCE *once, void *unused, void **result) {
    (void)once, (void)unused, (void)result;
    HMODULE library;
    if (!GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                            (const wchar_t *)&library_directory, &library))
        return FALSE;
    char *loaded = windows_module_path(library);
    char *path = loaded ? windows_resolve(loaded) : NULL;
    free(loaded);
    if (!path)
        return FALSE;
    *strrchr(path, '\\') = '\0';
    library_directory = path;
    return TRUE;
}

const char *os_library_directory(void) {
    static INIT_ONCE once = INIT_ONCE_STATIC_INIT;
    return InitOnceExecuteOnce(&once, find_library_directory, NULL, NULL) ? library_directory : "";
}

const char *os_variable(const char *name) {
    return windows_variable(name);
}

char *os_cache_folder(void) {
    const char *base = os_variable("LOCALAPPDATA");
    char *folder;
    if (!base || !*base)
        return strdup("");
    return asprintf(&folder, "%s\\kbit", base) < 0 ? NULL : folder;
}

/* As in PATH, quotes are dropped, and a semicolon between them is part of the name. */
char *os_next_path(char **list) {
    char *entry = *list;
    char *end = entry;
    for (bool quoted = false; **list;) {
        const char letter = *(*list)++;
        if (letter == '"')
            quoted = !quoted;
        else if (letter != ';' || quoted)
            *end++ = letter;
        else if (end != entry)
            break;
    }
    *end = '\0';
    return *entry ? entry : NULL;
}

typedef struct {
    os_file_visitor *visit;
    void *user;
    const char *directory;
    kbit_status status;
} file_walk;

static BOOL visit_entry(void *user, const char *name) {
    file_walk *walk = user;
    walk->status = walk->visit(walk->user, walk->directory, name);
    return walk->status == KBIT_OK;
}

kbit_status os_each_file(const char *path, os_file_visitor *visit, void *user,
                         char reason[OS_REASON_CAPACITY]) {
    char *directory = windows_resolve(path);
    file_walk walk = {visit, user, directory, KBIT_OK};
    const DWORD error =
        directory ? windows_each_entry(directory, visit_entry, &walk) : GetLastError();
    free(directory);
    if (error == ERROR_NOT_ENOUGH_MEMORY)
        return OUT_OF_MEMORY();
    if (error)
        snprintf(reason, OS_REASON_CAPACITY, "%s", windows_error(error).text);
    return walk.status;
}

void *os_alloc(size_t bytes) {
    return _aligned_malloc(bytes, CACHE_LINE);
}

void os_free(void *pointer) {
    _aligned_free(pointer);
}

double os_seconds(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / (double)rate.QuadPart;
}
