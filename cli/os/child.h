/* Work that may crash or hang, in a process of its own. Windows cannot fork, so all that the child
 * needs to know is in its request. */
#ifndef KBIT_CLI_CHILD_H
#define KBIT_CLI_CHILD_H

#include <jansson.h>
#include <stddef.h>

typedef struct {
    json_t *report;    /* the last one sent, or NULL; the caller releases it */
    char failure[128]; /* such as "crashed (Segmentation fault)"; "" if the work finished */
} child_outcome;

/* What the child does; the doctor defines it. */
void child_work(const json_t *request);

/* The work is stopped once `seconds` pass without a report. Call it before any thread starts. */
child_outcome child_run(const json_t *request, int seconds);

/* In the child: sends what is known so far. */
void child_report(const json_t *report);

/* The rest is between child.c and the file for each system. */

/* Does the work and reports to that descriptor. The caller then ends the process at once. */
void child_serve(const json_t *request, int descriptor);

typedef enum { CHILD_FINISHED, CHILD_CLOSED, CHILD_SILENT } child_ending;

/* Reads until the child is done, closes its pipe or falls silent. */
child_ending child_listen(void *pipe, int seconds, json_t **report);

/* The count of bytes; 0 once the pipe is closed, and -1 if `seconds` pass with none. */
ptrdiff_t child_read(void *pipe, int seconds, char *bytes, size_t room);

/* On Windows the child is this program again, with that argument and the request on stdin. */
#define CHILD_ARGUMENT "--doctor-child"
_Noreturn void child_main(void);

#endif
