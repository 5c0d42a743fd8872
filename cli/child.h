/* Work that may crash or hang, in a process of its own. */
#ifndef KBIT_CLI_CHILD_H
#define KBIT_CLI_CHILD_H

#include <jansson.h>

typedef struct {
    json_t *report;    /* the last one sent, or NULL; the caller releases it */
    char failure[128]; /* such as "crashed (Segmentation fault)"; "" if the work finished */
} child_outcome;

typedef void child_work(void *argument);

/* The work is stopped once `seconds` pass without a report. Call it before any thread starts. */
child_outcome child_run(child_work *work, void *argument, int seconds);

/* In the child: sends what is known so far. */
void child_report(const json_t *report);

#endif
