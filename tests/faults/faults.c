#include "tests/faults/faults.h"

#include <fcntl.h>
#include <signal.h>

enum { WATCHED_DESCRIPTORS = 32 };

fault_plan faults_plan;
fault_outcome faults_outcome;

static long count_open_files(void) {
    long count = 0;
    for (int descriptor = 0; descriptor < WATCHED_DESCRIPTORS; descriptor++)
        count += fcntl(descriptor, F_GETFD) >= 0;
    return count;
}

void faults_begin(fault_plan plan) {
    faults_outcome = (fault_outcome){.leaked_files = -count_open_files()};
    faults_plan = plan;
}

fault_outcome faults_end(void) {
    faults_plan = (fault_plan){0};
    faults_outcome.leaked_blocks = allocations_take_count();
    faults_outcome.leaked_files += count_open_files();
    return faults_outcome;
}

bool faults_strike(fault_kind kind, const char *function) {
    const bool kills = faults_plan.kind == KILL_AT_FILE_CALL;
    if (kind != (kills ? FAIL_FILE_CALL : faults_plan.kind))
        return false;
    if (++faults_outcome.calls != faults_plan.number)
        return faults_plan.lasting && faults_outcome.failed;
    if (kills)
        raise(SIGKILL);
    faults_outcome.failed = function;
    return true;
}
