/* What the command asks of the operating system. Its text is UTF-8 on every system. */
#ifndef KBIT_CLI_SYSTEM_H
#define KBIT_CLI_SYSTEM_H

#include <stdbool.h>
#include <stdio.h>

/* In main.c; the system's entry point calls it. */
int cli_main(int argc, char **argv);

/* NULL if it is unset. */
const char *cli_variable(const char *name);

/* Sets a variable that is unset, for libraries that are loaded later. Both texts are ASCII. */
void cli_default_variable(const char *name, const char *value);

#ifdef _WIN32
#define CLI_HOME_VARIABLE "USERPROFILE"
#else
#define CLI_HOME_VARIABLE "HOME"
#endif

bool cli_path_exists(const char *path);

/* For reading; NULL on failure. */
FILE *cli_open_file(const char *path);

bool cli_is_terminal(FILE *stream);

/* Of the terminal behind stderr; 0 if unknown. */
int cli_terminal_columns(void);

/* Calls `notice`, on any thread or from a signal handler, instead of ending the process. */
void cli_on_interrupt(void (*notice)(void));

#endif
