/* A plugin's DLLs are looked for beside it, beside libkbit, beside the program and in System32, and
 * never in PATH or the current folder. When it does not load, its imports are walked to say why. */
#include "core/os/loader.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/platform/utf8_windows.h"
#include "core/error.h"
#include "core/os/os.h"
#include "core/os/pe_check.h"

#define REJECT(...) FAIL(KBIT_ERROR_PLUGIN, __VA_ARGS__)
#define NEEDS " needs "
#define NOT_FOUND ", which was not found"
#define EXPECTED_IN ", expected in "

enum { MOST_LIBRARIES = 64 };

static kbit_status reject_open(const char *path) {
    return REJECT("cannot open %s: %s", path, windows_error(GetLastError()).text);
}

static kbit_status view_contents(const char *path, HANDLE file, pe_image *image) {
    BY_HANDLE_FILE_INFORMATION facts;
    if (GetFileType(file) != FILE_TYPE_DISK || !GetFileInformationByHandle(file, &facts) ||
        facts.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY)
        return REJECT("%s is not a regular file", path);
    const size_t size = (size_t)facts.nFileSizeHigh << 32 | facts.nFileSizeLow;
    HANDLE mapping = size ? CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL) : NULL;
    const void *bytes = mapping ? MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, size) : NULL;
    const kbit_status status =
        bytes || !size ? pe_check(path, bytes, size, image) : reject_open(path);
    if (mapping)
        CloseHandle(mapping);
    return status;
}

/* Checks a file, and then visits its imports if there is a visitor. */
static kbit_status read_dll(const char *path, pe_import_visitor *visit, void *user) {
    wchar_t *wide = windows_path(path);
    HANDLE file = wide ? CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL,
                                     OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, NULL)
                       : INVALID_HANDLE_VALUE;
    pe_image image = {0};
    kbit_status status =
        file == INVALID_HANDLE_VALUE ? reject_open(path) : view_contents(path, file, &image);
    free(wide);
    if (status == KBIT_OK && visit)
        status = pe_each_import(&image, visit, user);
    if (image.bytes)
        UnmapViewOfFile(image.bytes);
    if (file != INVALID_HANDLE_VALUE)
        CloseHandle(file);
    return status;
}

kbit_status loader_check_file(const char *path) {
    return read_dll(path, NULL, NULL);
}

/* Takes a full path or a bare name. Returns the system's error, or 0. */
static DWORD load(const char *file, HMODULE *module) {
    const bool is_path = strchr(file, '\\');
    wchar_t *wide = is_path ? windows_path(file) : windows_widen(file);
    const DWORD flags =
        LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | (is_path ? LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR : 0);
    *module = wide ? LoadLibraryExW(wide, NULL, flags) : NULL;
    const DWORD error = *module ? 0 : GetLastError();
    free(wide);
    return error;
}

typedef struct {
    const char *plugin;
    char *seen[MOST_LIBRARIES]; /* DLLs may import each other */
    int seen_count;
} diagnosis;

typedef struct {
    diagnosis *whole;
    const char *path;
    const char *library; /* that of the last import */
    HMODULE module;
} importer;

static kbit_status check_import(void *user, const pe_import *import);

static char *file_in(const char *folder, size_t length, const char *name) {
    char *path;
    if (asprintf(&path, "%.*s\\%s", (int)length, folder, name) < 0)
        return NULL;
    HANDLE file = windows_peek(path, 0);
    if (file != INVALID_HANDLE_VALUE) {
        CloseHandle(file);
        return path;
    }
    free(path);
    return NULL;
}

/* The copy beside the plugin or libkbit; NULL if the name is left to the system. */
static char *find_shipped(const char *plugin, const char *name) {
    char *path = file_in(plugin, (size_t)(strrchr(plugin, '\\') - plugin), name);
    const char *own = os_library_directory();
    return path || !*own ? path : file_in(own, strlen(own), name);
}

static kbit_status check_shipped(diagnosis *whole, const char *path) {
    for (int i = 0; i < whole->seen_count; i++)
        if (strcmp(whole->seen[i], path) == 0)
            return KBIT_OK;
    char *copy = whole->seen_count < MOST_LIBRARIES ? strdup(path) : NULL;
    if (!copy)
        return KBIT_OK;
    whole->seen[whole->seen_count++] = copy;
    return read_dll(path, check_import, &(importer){.whole = whole, .path = path});
}

static kbit_status load_library_of(importer *from, const char *shipped) {
    if (shipped)
        TRY(check_shipped(from->whole, shipped));
    /* A DLL that the process has already stands for every other of its name. */
    from->module = GetModuleHandleA(from->library);
    const DWORD error = from->module ? 0 : load(shipped ? shipped : from->library, &from->module);
    if (error == ERROR_MOD_NOT_FOUND && !shipped)
        return REJECT("%s" NEEDS "%s" NOT_FOUND, from->path, from->library);
    if (error)
        return REJECT("%s" NEEDS "%s, which does not load: %s (error %lu)", from->path,
                      shipped ? shipped : from->library, windows_error(error).text, error);
    return KBIT_OK;
}

static kbit_status reject_import(const importer *from, const pe_import *import) {
    char ordinal[sizeof "#65535"];
    snprintf(ordinal, sizeof ordinal, "#%u", import->ordinal);
    char *provider = windows_module_path(from->module);
    kbit_set_error(KBIT_ERROR_PLUGIN, "%s: undefined symbol: %s" EXPECTED_IN "%s", from->path,
                   import->symbol ? import->symbol : ordinal, provider ? provider : from->library);
    free(provider);
    return KBIT_ERROR_PLUGIN;
}

static kbit_status check_import(void *user, const pe_import *import) {
    importer *from = user;
    if (from->library != import->library) {
        from->library = import->library;
        char *shipped = find_shipped(from->whole->plugin, import->library);
        const kbit_status status = load_library_of(from, shipped);
        free(shipped);
        TRY(status);
    }
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): this is how an ordinal is passed. */
    const char *wanted = import->symbol ? import->symbol : MAKEINTRESOURCEA(import->ordinal);
    return GetProcAddress(from->module, wanted) ? KBIT_OK : reject_import(from, import);
}

static kbit_status check_imports(const char *path) {
    diagnosis whole = {.plugin = path};
    const kbit_status status = check_shipped(&whole, path);
    for (int i = 0; i < whole.seen_count; i++)
        free(whole.seen[i]);
    return status;
}

/* Wine loads a DLL with a missing import, and ends the process when that is called. */
static bool binds_lazily(void) {
    return GetProcAddress(GetModuleHandleW(L"ntdll.dll"), "wine_get_version");
}

static HMODULE load_or_explain(const char *path) {
    HMODULE module;
    const DWORD error = load(path, &module);
    if ((error || binds_lazily()) && check_imports(path) != KBIT_OK)
        return NULL;
    if (error)
        kbit_set_error(KBIT_ERROR_PLUGIN, "%s does not load: %s (error %lu)", path,
                       windows_error(error).text, error);
    return module;
}

void *loader_open_module(const char *path) {
    wchar_t *own = windows_path(os_library_directory());
    DLL_DIRECTORY_COOKIE searched = own ? AddDllDirectory(own) : NULL;
    free(own);
    DWORD mode = 0;
    SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode); /* or a bad DLL opens a dialog */
    HMODULE module = load_or_explain(path);
    SetThreadErrorMode(mode, NULL);
    if (searched)
        RemoveDllDirectory(searched);
    return module;
}

void *loader_find_symbol(void *module, const char *name) {
    return (void *)GetProcAddress(module, name);
}

void loader_suggest_remedy(const char *path, const char *message, char remedy[REMEDY_CAPACITY]) {
    const char *missing = strstr(message, NOT_FOUND);
    const char *provider = strstr(message, EXPECTED_IN);
    if (missing) {
        const char *name = missing;
        while (name > message && strncmp(name, NEEDS, strlen(NEEDS)) != 0)
            name--;
        name += strlen(NEEDS);
        snprintf(remedy, REMEDY_CAPACITY, "put %.*s beside %s; PATH is not searched",
                 (int)(missing - name), name, path);
    } else if (provider) {
        snprintf(remedy, REMEDY_CAPACITY,
                 "replace %s with the release that the plugin was built for",
                 provider + strlen(EXPECTED_IN));
    }
}
