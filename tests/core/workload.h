/* Every op once, on seeded operands, with what a program creates around them. */
#ifndef KBIT_TESTS_CORE_WORKLOAD_H
#define KBIT_TESTS_CORE_WORKLOAD_H

#include <stdbool.h>

#include "kbit/kbit.h"

typedef struct {
    int64_t rows; /* of activations; even, and at most `side` */
    int64_t side; /* of the square weights; a multiple of 64 */
    int threads;  /* for each op */
    bool wrote_and_failed;
    uint64_t digest; /* of all results */
} workload;

/* Stops at the first failure, and releases everything either way. Any thread may call it. */
kbit_status workload_run(workload *work, kbit_device *device);

/* Folds bytes into a digest. */
uint64_t digest_bytes(uint64_t digest, const void *bytes, size_t size);

#endif
