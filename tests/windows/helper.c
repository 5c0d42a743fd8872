/* A DLL that a plugin calls as it prepares a device. HELPER_FAULT is crash, hang or exit. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <windows.h>

__declspec(dllimport) int inner_function(void);
__declspec(dllexport) int dependency_function(void);

static BOOL has_fault(const char *name) {
    const char *fault = getenv("HELPER_FAULT");
    return fault && strcmp(fault, name) == 0;
}

int dependency_function(void) {
    puts("driver chatter");
    fflush(stdout);
    if (has_fault("crash"))
        RaiseException(EXCEPTION_ACCESS_VIOLATION, EXCEPTION_NONCONTINUABLE, 0, NULL);
    if (has_fault("hang"))
        Sleep(INFINITE);
    if (has_fault("exit"))
        ExitProcess(EXIT_SUCCESS);
    return inner_function();
}
