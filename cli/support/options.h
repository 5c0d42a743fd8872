/* A subcommand's arguments. Every subcommand also takes --backend, --json and --help. */
#ifndef KBIT_CLI_OPTIONS_H
#define KBIT_CLI_OPTIONS_H

#include <stdbool.h>
#include <stdlib.h>

#include "kbit/base.h"

/* Beside EXIT_SUCCESS and EXIT_FAILURE. */
enum { EXIT_USAGE = 2 };

/* The values of an option that may be repeated. The caller frees `items`. */
typedef struct {
    const char **items;
    int count;
} cli_list;

/* Set one of the destinations. It keeps its value when the option is not given. */
typedef struct {
    const char *name;       /* "block-size" */
    const char *value_name; /* "N", for the help; NULL for a flag */
    const char *help;
    bool *flag;
    const char **text;
    cli_list *list;
    int64_t *integer; /* from `least` to `most` */
    int64_t least, most;
    int *choice;                /* an index into `choices`, matched in any case */
    const char *const *choices; /* ends with NULL */
} cli_option;

typedef struct {
    const char *operands; /* "SRC DST", for the help; NULL for none */
    int least_operands, most_operands;
    const char *description;
    const cli_option *options; /* NULL, or ends with {0} */
} cli_syntax;

typedef struct {
    const char *command;
    const char *backend; /* NULL unless given */
    bool json;
    char **operands;
    int operand_count;
} cli_arguments;

/* Exits the process after --help, and with EXIT_USAGE on a mistake. */
cli_arguments cli_parse(const cli_syntax *syntax, int argc, char **argv);

/* Reports a mistake that cli_parse cannot see, and returns EXIT_USAGE. */
int cli_usage_error(const cli_arguments *arguments, const char *format, ...) KBIT_PRINTF(2);

#endif
