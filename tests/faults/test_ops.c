/* The core and the cpu plugin when memory runs out, from making a context to destroying it. */
#include "tests/core/fixture.h"
#include "tests/core/workload.h"
#include "tests/faults/sweep.h"

typedef struct {
    const char *backend;
    workload work;
    uint64_t digest;
} session;

static kbit_status run_session(void *user) {
    session *self = user;
    kbit_context *context;
    kbit_device *device;
    kbit_status status = kbit_context_create(&OPTIONS(.log_level = KBIT_LOG_OFF), &context);
    if (status == KBIT_OK)
        status = kbit_device_open(context, self->backend, &device);
    if (status == KBIT_OK)
        status = workload_run(&self->work, device);
    kbit_context_destroy(context);
    self->digest = status == KBIT_OK ? self->work.digest : self->work.wrote_and_failed;
    return status;
}

static uint64_t take_digest(void *user, const fault_plan *plan) {
    (void)plan;
    session *self = user;
    self->work.wrote_and_failed = false;
    return self->digest;
}

static void sweep_backend(const char *backend, int64_t rows) {
    session self = {.backend = backend, .work = {.rows = rows, .side = 64, .threads = 1}};
    sweep(&(scenario){run_session, take_digest, &self}, (fault_plan){.kind = FAIL_ALLOCATION});
}

static void on_the_cpu(void **state) {
    (void)state;
    sweep_backend("cpu", 2);
    sweep_backend("cpu", 64);
}

static void staged_through_the_cpu(void **state) {
    (void)state;
    add_fake();
    sweep_backend("fake", 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {FIXTURE_TEST(on_the_cpu),
                                       FIXTURE_TEST(staged_through_the_cpu)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
