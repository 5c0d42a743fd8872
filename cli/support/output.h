/* Results for stdout and messages for stderr. Text from files and variables is safe to pass in. */
#ifndef KBIT_CLI_OUTPUT_H
#define KBIT_CLI_OUTPUT_H

#include <jansson.h>
#include <stdio.h>

#include "kbit/base.h"

/* Writes text with control characters and invalid UTF-8 as \xNN. */
void cli_put_escaped(FILE *stream, const char *text);

/* Formats one line, escapes all of it, and adds the newline. */
void cli_line(FILE *stream, const char *format, ...) KBIT_PRINTF(2);

/* Writes "kbit: error: ..." to stderr and returns EXIT_FAILURE. */
int cli_fail(const char *format, ...) KBIT_PRINTF(1);

/* The same for kbit_last_error(). */
int cli_fail_from_library(void);

/* Writes "kbit: warning: ..." to stderr. */
void cli_warn(const char *format, ...) KBIT_PRINTF(1);

/* A JSON string, with invalid UTF-8 as U+FFFD; null for NULL. */
json_t *cli_json_text(const char *text);

/* A JSON number; null for a NaN or an infinity. */
json_t *cli_json_number(double value);

/* Writes a document to stdout and releases it. Returns an exit status; NULL is a failure. */
int cli_print_json(json_t *document);

/* Returned by value, so that `cli_size(bytes).text` can be an argument of printf. */
typedef struct {
    char text[32];
} cli_quantity;

/* "512 B", "1.50 MB", "269 MB": powers of 1000. */
cli_quantity cli_size(double bytes);

/* "12.3 us", "4.56 s", "3 min 05 s", "1 h 02 min". */
cli_quantity cli_duration(double seconds);

#endif
