/* Runs a scenario once for each call that can fail, and judges every run. */
#ifndef KBIT_TESTS_FAULTS_SWEEP_H
#define KBIT_TESTS_FAULTS_SWEEP_H

#include "kbit/base.h"
#include "tests/faults/faults.h"

typedef struct {
    kbit_status (*run)(void *user);
    /* A digest of what the last run left. It also undoes the run. */
    uint64_t (*inspect)(void *user, const fault_plan *plan);
    void *user;
} scenario;

/* A run must give the result of one without a fault, or else fail with the true cause and leave
 * what `inspect` finds before any run. Neither may leak. */
void sweep(const scenario *test, fault_plan plan);

#endif
