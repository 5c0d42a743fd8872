#include "tests/faults/sweep.h"

#include <errno.h>
#include <string.h>

#include "tests/unit.h"

typedef struct {
    kbit_status status;
    fault_outcome faults;
    uint64_t digest;
} trial;

static trial try_plan(const scenario *test, fault_plan plan) {
    trial result;
    faults_begin(plan);
    result.status = test->run(test->user);
    result.faults = faults_end();
    result.digest = test->inspect(test->user, &plan);
    return result;
}

static bool names_cause(fault_kind kind, kbit_status status) {
    const char *message = kbit_last_error();
    if (kind == FAIL_ALLOCATION)
        return status != KBIT_ERROR_FORMAT && !strstr(message, "remove") &&
               (strstr(message, " memory") || strstr(message, "cannot allocate"));
    return status == KBIT_ERROR_IO &&
           (strstr(message, strerror(EIO)) || strstr(message, strerror(ENOSPC)));
}

static const char *complaint(const trial *run, fault_kind kind, uint64_t before, uint64_t after) {
    if (!run->faults.failed)
        return "the run did not get there";
    if (run->faults.leaked_blocks || run->faults.leaked_files)
        return "it leaks";
    if (run->status == KBIT_OK)
        return run->digest != after    ? "the result is wrong"
               : run->faults.lost_data ? "it goes unreported"
                                       : NULL;
    if (run->digest != before)
        return "something is left behind";
    return names_cause(kind, run->status) ? NULL : "the error gives another cause";
}

void sweep(const scenario *test, fault_plan plan) {
    const uint64_t before = test->inspect(test->user, &plan);
    try_plan(test, plan); /* loads what stays for the life of the process */
    const trial sound = try_plan(test, plan);
    if (sound.status != KBIT_OK)
        fail_msg("%s", kbit_last_error());
    assert_true(sound.faults.calls > 0 && sound.digest != before);
    int complaints = 0;
    for (int lasting = 0; lasting <= TRY_LASTING_FAULTS; lasting++) {
        plan.lasting = lasting;
        for (plan.number = 1; plan.number <= sound.faults.calls; plan.number++) {
            const trial run = try_plan(test, plan);
            const char *problem = complaint(&run, plan.kind, before, sound.digest);
            if (problem && complaints++ < 10)
                print_error("call %ld%s, to %s: %s (%s: %s)\n", plan.number,
                            lasting ? " and later" : "", run.faults.failed, problem,
                            kbit_status_name(run.status), kbit_last_error());
        }
    }
    print_message("failed each of %ld calls\n", sound.faults.calls);
    assert_int_equal(complaints, 0);
}
