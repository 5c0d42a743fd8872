/* Linked into a copy of the command, it follows FAULT_PLAN: the fields of a fault_plan, as numbers.
 * A plan that spares all ends by writing the number of calls to stderr. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/faults/faults.h"

static void report_calls(void) {
    fprintf(stderr, "\n%ld\n", faults_end().calls);
}

__attribute__((constructor)) static void follow_plan(void) {
    char *rest = getenv("FAULT_PLAN");
    if (!rest)
        return;
    fault_plan plan;
    plan.kind = (fault_kind)strtol(rest, &rest, 10);
    plan.number = strtol(rest, &rest, 10);
    plan.lasting = strtol(rest, &rest, 10);
    plan.without_swap = strtol(rest, &rest, 10);
    if (plan.number == 0)
        atexit(report_calls);
    faults_begin(plan);
}
