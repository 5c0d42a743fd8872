/* The controls of fake_cublaslt.c, which a test finds with dlsym. */
#ifndef KBIT_TESTS_FAKE_CUBLASLT_H
#define KBIT_TESTS_FAKE_CUBLASLT_H

#include <stdatomic.h>
#include <stdbool.h>

typedef struct {
    bool fails_to_start, fails_to_multiply;
    bool lacks_short_sums; /* it has no kernel for a sum of fewer than 16 terms */
    atomic_int handles, starts, products;
} fake_lt_settings;

#endif
