/* The child writes each report to a pipe as one line of JSON, and an empty line when it is done. */
#include "cli/os/child.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST_REPORT = 1 << 20 };

static FILE *to_parent;

static void end_line(void) {
    fputc('\n', to_parent);
    fflush(to_parent);
}

void child_report(const json_t *report) {
    json_dumpf(report, to_parent, JSON_COMPACT);
    end_line();
}

void child_serve(const json_t *request, int descriptor) {
    to_parent = fdopen(descriptor, "wb");
    if (!to_parent || !request)
        _Exit(EXIT_FAILURE);
    child_work(request);
    fflush(stdout);
    fflush(stderr);
    end_line();
}

child_ending child_listen(void *pipe, int seconds, json_t **report) {
    static char pending[LONGEST_REPORT];
    size_t used = 0;
    for (;;) {
        const ptrdiff_t length = child_read(pipe, seconds, pending + used, sizeof pending - used);
        if (length <= 0)
            return length ? CHILD_SILENT : CHILD_CLOSED;
        used += (size_t)length;
        for (const char *end; (end = memchr(pending, '\n', used));) {
            if (end == pending)
                return CHILD_FINISHED;
            json_decref(*report);
            *report = json_loadb(pending, (size_t)(end - pending), 0, NULL);
            used -= (size_t)(end + 1 - pending);
            memmove(pending, end + 1, used);
        }
    }
}
