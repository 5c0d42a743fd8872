/* Calls back into the Python package that started the command. */
#ifndef KBIT_CLI_PYTHON_H
#define KBIT_CLI_PYTHON_H

#include <jansson.h>

/* The package sets it to its interpreter's path. */
#define PYTHON_VARIABLE "_KBIT_PYTHON"

/* As `python -m`, but without the current folder on the path, where a model's own code may lie. */
#define PYTHON_PROGRAM                                                                             \
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "                             \
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"

/* Runs a module with one argument. Returns the JSON object that it prints, or NULL. */
json_t *cli_python_json(const char *module, const char *argument);

#endif
