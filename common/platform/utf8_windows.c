#include "common/platform/utf8_windows.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#define LONG_PREFIX L"\\\\?\\"
#define LONG_NETWORK_PREFIX LONG_PREFIX L"UNC\\"
#define NETWORK_PREFIX L"\\\\"
#define DEVICE_PREFIX L"\\\\.\\"

/* In characters. A folder's short path must leave room for a name of 8.3. */
enum { LONGEST_TEXT = 32768, LONGEST_SHORT_PATH = MAX_PATH - 13 };

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory)
        SetLastError(ERROR_NOT_ENOUGH_MEMORY);
    return memory;
}

static void release(void *memory) {
    const DWORD error = GetLastError();
    free(memory);
    SetLastError(error);
}

static wchar_t *allocate_longest(void) {
    return allocate(LONGEST_TEXT * sizeof(wchar_t));
}

static BOOL starts_with(const wchar_t *text, const wchar_t *prefix) {
    return wcsncmp(text, prefix, wcslen(prefix)) == 0;
}

wchar_t *windows_widen(const char *text) {
    const int count = MultiByteToWideChar(CP_UTF8, 0, text, -1, NULL, 0);
    wchar_t *wide = count ? allocate((size_t)count * sizeof *wide) : NULL;
    if (wide)
        MultiByteToWideChar(CP_UTF8, 0, text, -1, wide, count);
    return wide;
}

char *windows_narrow(const wchar_t *text) {
    const int count = WideCharToMultiByte(CP_UTF8, 0, text, -1, NULL, 0, NULL, NULL);
    char *narrow = count ? allocate((size_t)count) : NULL;
    if (narrow)
        WideCharToMultiByte(CP_UTF8, 0, text, -1, narrow, count, NULL, NULL);
    return narrow;
}

/* The text must have room. */
static void replace_prefix(wchar_t *text, const wchar_t *old, const wchar_t *new) {
    const wchar_t *rest = text + wcslen(old);
    wmemmove(text + wcslen(new), rest, wcslen(rest) + 1);
    wmemcpy(text, new, wcslen(new));
}

static wchar_t *make_absolute(const wchar_t *path) {
    const DWORD count = GetFullPathNameW(path, 0, NULL, NULL);
    wchar_t *full = count ? allocate(count * sizeof *full + sizeof LONG_NETWORK_PREFIX) : NULL;
    if (!full)
        return NULL;
    const DWORD length = GetFullPathNameW(path, count, full, NULL);
    if (length == 0 || length >= count) { /* another thread has changed the current folder */
        free(full);
        SetLastError(ERROR_PATH_NOT_FOUND);
        return NULL;
    }
    if (length <= LONGEST_SHORT_PATH || starts_with(full, LONG_PREFIX) ||
        starts_with(full, DEVICE_PREFIX))
        return full;
    if (starts_with(full, NETWORK_PREFIX))
        replace_prefix(full, NETWORK_PREFIX, LONG_NETWORK_PREFIX);
    else
        replace_prefix(full, L"", LONG_PREFIX);
    return full;
}

wchar_t *windows_path(const char *path) {
    wchar_t *wide = windows_widen(path);
    wchar_t *full = wide ? make_absolute(wide) : NULL;
    release(wide);
    return full;
}

HANDLE windows_peek(const char *path, DWORD flags) {
    wchar_t *wide = windows_path(path);
    HANDLE handle = wide ? CreateFileW(wide, FILE_READ_ATTRIBUTES,
                                       FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, NULL,
                                       OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS | flags, NULL)
                         : INVALID_HANDLE_VALUE;
    release(wide);
    return handle;
}

/* Frees `path`, and gives it as a user would write it. */
static char *take_path(wchar_t *path, DWORD length) {
    char *narrow = NULL;
    if (length > 0 && length < LONGEST_TEXT) {
        if (starts_with(path, LONG_NETWORK_PREFIX))
            replace_prefix(path, LONG_NETWORK_PREFIX, NETWORK_PREFIX);
        else if (starts_with(path, LONG_PREFIX) && path[wcslen(LONG_PREFIX) + 1] == L':')
            replace_prefix(path, LONG_PREFIX, L"");
        narrow = windows_narrow(path);
    }
    release(path);
    return narrow;
}

char *windows_resolve(const char *path) {
    HANDLE handle = windows_peek(path, 0);
    if (handle == INVALID_HANDLE_VALUE)
        return NULL;
    wchar_t *final = allocate_longest();
    DWORD length = final ? GetFinalPathNameByHandleW(handle, final, LONGEST_TEXT, 0) : 0;
    CloseHandle(handle);
    if (final && length == 0) { /* RAM disks and some shared folders cannot tell */
        free(final);
        final = windows_path(path);
        length = final ? (DWORD)wcslen(final) : 0;
    }
    return take_path(final, length);
}

char *windows_module_path(HMODULE module) {
    wchar_t *path = allocate_longest();
    return take_path(path, path ? GetModuleFileNameW(module, path, LONGEST_TEXT) : 0);
}

static char *read_variable(const char *name) {
    wchar_t *wide_name = windows_widen(name);
    const DWORD count = wide_name ? GetEnvironmentVariableW(wide_name, NULL, 0) : 0;
    wchar_t *value = count ? allocate(count * sizeof *value) : NULL;
    char *narrow = NULL;
    if (value) {
        value[0] = L'\0';
        GetEnvironmentVariableW(wide_name, value, count);
        narrow = windows_narrow(value);
    }
    release(value);
    release(wide_name);
    return narrow;
}

typedef struct kept_value {
    struct kept_value *next;
    char text[];
} kept_value;

/* One lasting copy of each distinct value, since callers do not say when they are done. */
static const char *keep(const char *text) {
    static SRWLOCK lock = SRWLOCK_INIT;
    static kept_value *values;
    AcquireSRWLockExclusive(&lock);
    kept_value *value = values;
    while (value && strcmp(value->text, text) != 0)
        value = value->next;
    if (!value && (value = allocate(sizeof *value + strlen(text) + 1))) {
        memcpy(value->text, text, strlen(text) + 1);
        value->next = values;
        values = value;
    }
    ReleaseSRWLockExclusive(&lock);
    return value ? value->text : NULL;
}

const char *windows_variable(const char *name) {
    char *value = read_variable(name);
    const char *kept = value ? keep(value) : NULL;
    release(value);
    return kept;
}

windows_message windows_error(DWORD error) {
    windows_message message;
    wchar_t words[sizeof message.text / 3]; /* a character takes up to three bytes */
    DWORD length = FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS |
                                      FORMAT_MESSAGE_MAX_WIDTH_MASK,
                                  NULL, error, 0, words, ARRAYSIZE(words), NULL);
    while (length > 0 && wcschr(L" .\r\n", words[length - 1]))
        words[--length] = L'\0';
    if (!length ||
        !WideCharToMultiByte(CP_UTF8, 0, words, -1, message.text, sizeof message.text, NULL, NULL))
        snprintf(message.text, sizeof message.text, "Windows error %lu", error);
    return message;
}

static HANDLE start_listing(const char *folder, WIN32_FIND_DATAW *first) {
    char *pattern = allocate(strlen(folder) + sizeof "\\*");
    if (pattern)
        sprintf(pattern, "%s\\*", folder);
    wchar_t *wide = pattern ? windows_path(pattern) : NULL;
    HANDLE listing = wide ? FindFirstFileW(wide, first) : INVALID_HANDLE_VALUE;
    release(wide);
    release(pattern);
    return listing;
}

DWORD windows_each_entry(const char *folder, windows_visitor *visit, void *user) {
    WIN32_FIND_DATAW entry;
    HANDLE listing = start_listing(folder, &entry);
    if (listing == INVALID_HANDLE_VALUE) /* an empty drive has not even . and .. */
        return GetLastError() == ERROR_FILE_NOT_FOUND ? 0 : GetLastError();
    DWORD error = 0;
    for (BOOL go_on = TRUE; go_on && !error;) {
        char *name = windows_narrow(entry.cFileName);
        if (name && strcmp(name, ".") != 0 && strcmp(name, "..") != 0)
            go_on = visit(user, name);
        if (!name || (go_on && !FindNextFileW(listing, &entry)))
            error = GetLastError();
        free(name);
    }
    FindClose(listing);
    return error == ERROR_NO_MORE_FILES ? 0 : error;
}
