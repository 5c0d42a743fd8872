#include "cli/os/system.h"

#include <io.h>
#include <stdlib.h>
#include <string.h>

#include "cli/os/child.h"
#include "common/platform/utf8_windows.h"

/* What closing the console waits for, at most, before it ends the process. */
enum { CLOSING_MILLISECONDS = 5000 };

static void (*interrupt_notice)(void);

/* The console outlives the command, so it is left as it was found. */
static UINT console_code_page;
static DWORD console_mode;

static void restore_console(void) {
    SetConsoleOutputCP(console_code_page);
    if (console_mode)
        SetConsoleMode(GetStdHandle(STD_OUTPUT_HANDLE), console_mode);
}

static void finish_output(void) {
    fflush(NULL);
    restore_console();
}

static BOOL WINAPI handle_console_event(DWORD event) {
    if (!interrupt_notice) {
        restore_console();
        return FALSE;
    }
    interrupt_notice();
    if (event != CTRL_C_EVENT && event != CTRL_BREAK_EVENT)
        Sleep(CLOSING_MILLISECONDS); /* the process ends as soon as this returns */
    return TRUE;
}

static void prepare_console(void) {
    console_code_page = GetConsoleOutputCP();
    SetConsoleCtrlHandler(handle_console_event, TRUE);
    atexit(finish_output);
    SetConsoleOutputCP(CP_UTF8);
    HANDLE output = GetStdHandle(STD_OUTPUT_HANDLE);
    if (GetConsoleMode(output, &console_mode))
        SetConsoleMode(output, console_mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
}

int wmain(int argc, wchar_t **wide_arguments);

int wmain(int argc, wchar_t **wide_arguments) {
    static char **arguments;
    arguments = calloc((size_t)argc + 1, sizeof *arguments);
    for (int i = 0; i < argc; i++) {
        if (!arguments || !(arguments[i] = windows_narrow(wide_arguments[i]))) {
            fputs("kbit: error: out of memory\n", stderr);
            return EXIT_FAILURE;
        }
    }
    if (argc == 2 && strcmp(arguments[1], CHILD_ARGUMENT) == 0)
        child_main();
    prepare_console();
    return cli_main(argc, arguments);
}

const char *cli_variable(const char *name) {
    return windows_variable(name);
}

void cli_default_variable(const char *name, const char *value) {
    if (!getenv(name))
        _putenv_s(name, value);
}

bool cli_path_exists(const char *path) {
    wchar_t *wide = windows_path(path);
    const bool exists = wide && GetFileAttributesW(wide) != INVALID_FILE_ATTRIBUTES;
    free(wide);
    return exists;
}

FILE *cli_open_file(const char *path) {
    wchar_t *wide = windows_path(path);
    FILE *file = wide ? _wfopen(wide, L"rb") : NULL;
    free(wide);
    return file;
}

/* isatty would say so of NUL too. */
bool cli_is_terminal(FILE *stream) {
    DWORD mode;
    return GetConsoleMode(LongToHandle((LONG)_get_osfhandle(_fileno(stream))), &mode);
}

int cli_terminal_columns(void) {
    CONSOLE_SCREEN_BUFFER_INFO screen;
    if (!GetConsoleScreenBufferInfo(GetStdHandle(STD_ERROR_HANDLE), &screen))
        return 0;
    return screen.srWindow.Right - screen.srWindow.Left + 1;
}

void cli_on_interrupt(void (*notice)(void)) {
    interrupt_notice = notice;
}
