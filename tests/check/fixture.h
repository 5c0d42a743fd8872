/* Test helpers on the default device, which KBIT_BACKEND picks. What they return is freed when the
 * group of tests ends. */
#ifndef KBIT_TESTS_CHECK_FIXTURE_H
#define KBIT_TESTS_CHECK_FIXTURE_H

#include "check/numbers.h"
#include "kbit/kbit.h"
#include "tests/unit.h"

#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if ((call) != KBIT_OK)                                                                     \
            fail_msg("%s", kbit_last_error());                                                     \
    } while (0)

#define assert_near(got, want, slack) assert_near_at(got, want, slack, #got, __FILE__, __LINE__)
void assert_near_at(double got, double want, double slack, const char *what, const char *file,
                    int line);

extern kbit_device *device;

int open_device(void **state);
int close_device(void **state);

/* Zeroed memory. */
void *on_host(int64_t count, size_t element_bytes);
void *on_device(int64_t count, size_t element_bytes);

void *upload(const void *bytes, int64_t count, size_t element_bytes);
void *download(const void *memory, int64_t count, size_t element_bytes);

/* The same through doubles. */
void *upload_as(element_type type, const double *values, int64_t count);
double *download_as(element_type type, const void *memory, int64_t count);
void *upload_constant(element_type type, double value, int64_t count);

/* An exec that lends the op all the workspace that it wants. */
const kbit_exec *with_workspace(kbit_op op, const void *args);

/* |got - want| / |want| */
double relative_error(const double *got, const double *want, int64_t count);

#endif
