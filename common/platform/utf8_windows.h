/* kbit's text is UTF-8 on every system. Windows' narrow calls read it in the code page of whichever
 * program loaded kbit, so every call that takes text goes through these. A result of NULL sets
 * GetLastError(); any other is to be freed. */
#ifndef KBIT_COMMON_UTF8_WINDOWS_H
#define KBIT_COMMON_UTF8_WINDOWS_H

#include <windows.h>

wchar_t *windows_widen(const char *text);
char *windows_narrow(const wchar_t *text);

/* An absolute path with backslashes, in the form that may be longer than MAX_PATH if it is. */
wchar_t *windows_path(const char *path);

/* Opens a file or folder for its attributes alone; INVALID_HANDLE_VALUE on failure. */
HANDLE windows_peek(const char *path, DWORD flags);

/* The absolute path of an existing file or folder, without links. */
char *windows_resolve(const char *path);

/* NULL stands for the program. */
char *windows_module_path(HMODULE module);

/* From the process's environment, which each C runtime's getenv only copies at its start. This
 * result is not to be freed. */
const char *windows_variable(const char *name);

typedef struct {
    char text[512];
} windows_message;

/* The system's words for an error, on one line and without the full stop. */
windows_message windows_error(DWORD error);

/* Visits each name but . and .., until the visitor returns FALSE. Returns the error, or 0. */
typedef BOOL windows_visitor(void *user, const char *name);
DWORD windows_each_entry(const char *folder, windows_visitor *visit, void *user);

#endif
