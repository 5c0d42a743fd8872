#include "cli/os/child.h"

#include <fcntl.h>
#include <io.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/os/clock.h"
#include "common/platform/utf8_windows.h"

/* A process that is stuck in a driver cannot be ended, so no wait for one is unbounded. */
enum { EXIT_MILLISECONDS = 1000, POLL_MILLISECONDS = 2 };
enum { OUTPUT_DESCRIPTOR = 1, ERROR_DESCRIPTOR = 2 };

#define FIRST_EXCEPTION_CODE 0x80000000UL

/* Not ExitProcess, which would run each DLL's own ending. */
_Noreturn static void end_now(DWORD status) {
    TerminateProcess(GetCurrentProcess(), status);
    abort();
}

/* Without it, a crash would wait for a debugger or a dialog. */
static LONG WINAPI end_on_crash(EXCEPTION_POINTERS *crash) {
    end_now(crash->ExceptionRecord->ExceptionCode);
}

void child_main(void) {
    SetErrorMode(SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX);
    SetUnhandledExceptionFilter(end_on_crash);
    const int pipe = _dup(OUTPUT_DESCRIPTOR);
    _setmode(pipe, _O_BINARY);
    /* A driver's chatter must not spoil the result. */
    if (_dup2(ERROR_DESCRIPTOR, OUTPUT_DESCRIPTOR) != 0)
        freopen("NUL", "w", stdout);
    SetStdHandle(STD_OUTPUT_HANDLE, GetStdHandle(STD_ERROR_HANDLE));
    child_serve(json_loadf(stdin, 0, NULL), pipe);
    end_now(EXIT_SUCCESS);
}

/* An anonymous pipe cannot be waited for. */
ptrdiff_t child_read(void *pipe, int seconds, char *bytes, size_t room) {
    const double deadline = cli_now() + seconds;
    DWORD count = 0;
    while (PeekNamedPipe(pipe, NULL, 0, NULL, &count, NULL) && count == 0) {
        if (cli_now() >= deadline)
            return -1;
        Sleep(POLL_MILLISECONDS);
    }
    return count && ReadFile(pipe, bytes, (DWORD)room, &count, NULL) ? (ptrdiff_t)count : 0;
}

typedef struct {
    HANDLE request; /* the end that the child reads */
    HANDLE reports, reports_of_child;
    HANDLE job;
    PROCESS_INFORMATION process;
} child;

static void close_handle(HANDLE *handle) {
    if (*handle)
        CloseHandle(*handle);
    *handle = NULL;
}

static bool hand_down(HANDLE handle) {
    return SetHandleInformation(handle, HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT);
}

/* The pipe is made large enough for all of it, so that the write cannot block. */
static bool post_request(child *started, const json_t *request) {
    const DWORD length = (DWORD)json_dumpb(request, NULL, 0, JSON_COMPACT);
    char *text = malloc(length + 1);
    HANDLE writer = NULL;
    DWORD written;
    const bool posted = text && json_dumpb(request, text, length, JSON_COMPACT) &&
                        CreatePipe(&started->request, &writer, NULL, length + 1) &&
                        WriteFile(writer, text, length, &written, NULL);
    close_handle(&writer);
    free(text);
    return posted && hand_down(started->request);
}

static bool start_process(child *started) {
    char *path = windows_module_path(NULL);
    wchar_t *program = path ? windows_path(path) : NULL;
    wchar_t command[] = L"kbit " CHILD_ARGUMENT;
    STARTUPINFOW streams = {.cb = sizeof streams,
                            .dwFlags = STARTF_USESTDHANDLES,
                            .hStdInput = started->request,
                            .hStdOutput = started->reports_of_child,
                            .hStdError = GetStdHandle(STD_ERROR_HANDLE)};
    hand_down(streams.hStdError);
    const bool running = program && CreateProcessW(program, command, NULL, NULL, TRUE, 0, NULL,
                                                   NULL, &streams, &started->process);
    free(program);
    free(path);
    return running;
}

/* The job ends the child if this process is killed. */
static void tie_to_parent(child *started) {
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits = {.BasicLimitInformation.LimitFlags =
                                                       JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE};
    started->job = CreateJobObjectW(NULL, NULL);
    if (started->job && SetInformationJobObject(started->job, JobObjectExtendedLimitInformation,
                                                &limits, sizeof limits))
        AssignProcessToJobObject(started->job, started->process.hProcess);
}

static void supervise(child *started, int seconds, child_outcome *outcome) {
    HANDLE process = started->process.hProcess;
    tie_to_parent(started);
    close_handle(&started->reports_of_child);
    const child_ending end = child_listen(started->reports, seconds, &outcome->report);
    DWORD status = 0;
    const bool exited = WaitForSingleObject(process, end == CHILD_SILENT ? 0 : EXIT_MILLISECONDS) ==
                            WAIT_OBJECT_0 &&
                        GetExitCodeProcess(process, &status);
    if (!exited && TerminateProcess(process, EXIT_FAILURE))
        WaitForSingleObject(process, EXIT_MILLISECONDS);
    if (end == CHILD_FINISHED)
        return;
    if (!exited)
        snprintf(outcome->failure, sizeof outcome->failure, "hung (timed out after %d s)", seconds);
    else if (status >= FIRST_EXCEPTION_CODE)
        snprintf(outcome->failure, sizeof outcome->failure, "crashed (exception 0x%08lX%s)", status,
                 status == EXCEPTION_ACCESS_VIOLATION ? ", access violation" : "");
    else
        snprintf(outcome->failure, sizeof outcome->failure, "ended the process (exit status %lu)",
                 status);
}

child_outcome child_run(const json_t *request, int seconds) {
    child_outcome outcome = {0};
    child started = {0};
    fflush(NULL);
    if (post_request(&started, request) &&
        CreatePipe(&started.reports, &started.reports_of_child, NULL, 0) &&
        hand_down(started.reports_of_child) && start_process(&started))
        supervise(&started, seconds, &outcome);
    else
        snprintf(outcome.failure, sizeof outcome.failure, "could not be probed (%.100s)",
                 windows_error(GetLastError()).text);
    close_handle(&started.request);
    close_handle(&started.reports);
    close_handle(&started.reports_of_child);
    close_handle(&started.process.hThread);
    close_handle(&started.process.hProcess);
    close_handle(&started.job);
    return outcome;
}
