#include "cli/os/python.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/platform/utf8_windows.h"

#define ARGUMENT_VARIABLE "_KBIT_ARGUMENT"

/* The argument goes through a variable, so that cmd.exe never parses it. */
json_t *cli_python_json(const char *module, const char *argument) {
    wchar_t *wide = windows_widen(argument);
    const BOOL is_set = wide && SetEnvironmentVariableW(L"" ARGUMENT_VARIABLE, wide);
    free(wide);
    char command[512];
    snprintf(command, sizeof command,
             "\"\"%%" PYTHON_VARIABLE "%%\" -c \"import os, sys; "
             "sys.argv.append(os.environ['" ARGUMENT_VARIABLE "']); " PYTHON_PROGRAM "\" %s\"",
             module);
    FILE *output = is_set ? _popen(command, "rb") : NULL;
    if (!output)
        return NULL;
    json_t *answer = json_loadf(output, 0, NULL);
    _pclose(output);
    return answer;
}
