/* Threads that share a context, threads that each make their own, and fork. cmocka's assertions are
 * for the main thread, so the workers only report whether all went well. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/core/fixture.h"
#include "tests/core/workload.h"

enum { THREADS = 16, ROUNDS = 20, BLOCK = 64, CHILD_SECONDS = 60 };

typedef struct {
    kbit_context *context; /* NULL: make one each round */
    int number;
    bool passed;
} worker;

static pthread_barrier_t start_line;
static const int64_t row_counts[] = {2, 32};
static uint64_t digests_when_alone[COUNT_OF(row_counts)];

/* Every value is its block's absmax, so it must come back exactly. */
static bool round_trip(kbit_device *device, float value, int64_t count, int threads) {
    const size_t blocks = (size_t)count / BLOCK;
    void *memory;
    if (kbit_alloc(device, KBIT_MEMORY_HOST, (size_t)count * 5 + blocks * 4, &memory))
        return false;
    float *values = memory, *absmax = values + count;
    uint8_t *codes = (uint8_t *)(absmax + blocks);
    for (int64_t i = 0; i < count; i++)
        values[i] = value;
    const kbit_exec *exec = KBIT_ARGS(kbit_exec, .num_threads = threads);
    bool passed = !kbit_quantize8(device,
                                  KBIT_ARGS(kbit_quantize8_args, KBIT_F32, .count = count,
                                            .block_size = BLOCK, .input = values, .codes = codes,
                                            .absmax = absmax),
                                  exec);
    memset(values, 0, (size_t)count * sizeof *values);
    passed = passed && !kbit_dequantize8(device,
                                         KBIT_ARGS(kbit_dequantize8_args, KBIT_F32, .count = count,
                                                   .block_size = BLOCK, .codes = codes,
                                                   .absmax = absmax, .output = values),
                                         exec);
    for (int64_t i = 0; i < count; i++)
        passed = passed && values[i] == value;
    return !kbit_free(device, memory) && passed;
}

static bool error_is_its_own(kbit_device *device, int number) {
    char wanted[32];
    snprintf(wanted, sizeof wanted, "m is %d;", -number);
    return kbit_int8_matmul(device, KBIT_ARGS(kbit_int8_matmul_args, .m = -number), NULL) &&
           strstr(kbit_last_error(), wanted);
}

static bool use(kbit_context *context, const char *spec, int number) {
    kbit_device *device;
    kbit_plugin_info info = {.struct_size = sizeof info};
    return !kbit_plugin_get_info(context, 0, &info) && !kbit_device_open(context, spec, &device) &&
           round_trip(device, (float)number, BLOCK, 1) && error_is_its_own(device, number);
}

static void *work(void *argument) {
    worker *self = argument;
    pthread_barrier_wait(&start_line);
    for (int round = 0; round < ROUNDS && self->passed; round++) {
        kbit_context *own = NULL;
        if (self->context)
            self->passed =
                use(self->context, self->number % 2 ? "bad,fake" : "bad,cpu", self->number);
        else
            self->passed = !kbit_context_create(&OPTIONS(.log_level = KBIT_LOG_OFF), &own) &&
                           use(own, "bad,cpu", self->number);
        kbit_context_destroy(own);
    }
    return NULL;
}

/* Large enough that each op splits its work between its own two threads. */
static bool run_every_op(kbit_context *context, int64_t rows, uint64_t *digest) {
    workload ops = {.rows = rows, .side = 192, .threads = 2};
    kbit_device *device;
    kbit_device_usage usage = {.struct_size = sizeof usage};
    const bool passed = !kbit_device_open(context, "cpu", &device) && !workload_run(&ops, device) &&
                        !kbit_device_get_usage(device, &usage);
    *digest = ops.digest;
    return passed;
}

/* Few rows and many take different kernels. A quarter of the workers have their own context. */
static void *work_on_every_op(void *argument) {
    worker *self = argument;
    kbit_context *own = NULL;
    uint64_t digest;
    pthread_barrier_wait(&start_line);
    self->passed = (self->number > THREADS / 4 || !kbit_context_create(NULL, &own)) &&
                   run_every_op(own ? own : self->context, row_counts[self->number % 2], &digest) &&
                   digest == digests_when_alone[self->number % 2];
    kbit_context_destroy(own);
    return NULL;
}

static void run_workers(void *(*task)(void *), kbit_context *context) {
    pthread_t threads[THREADS];
    worker workers[THREADS];
    pthread_barrier_init(&start_line, NULL, THREADS);
    for (int i = 0; i < THREADS; i++) {
        workers[i] = (worker){context, i + 1, true};
        assert_int_equal(pthread_create(&threads[i], NULL, task, &workers[i]), 0);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&start_line);
    for (int i = 0; i < THREADS; i++)
        assert_true(workers[i].passed);
}

static void threads_share_a_context(void **state) {
    (void)state;
    add_plugin("kbit-bad.so", "undefined-data");
    fake_settings *fake = add_fake();
    fake->host_memory = true;
    run_workers(work, new_context(OPTIONS(.log_level = KBIT_LOG_OFF)));
    assert_int_equal(fake->prepares, 1);
    assert_int_equal(fake->codebooks, KBIT_CODEBOOK_INT8); /* the standard ones, once */
}

static void threads_make_and_destroy_contexts(void **state) {
    (void)state;
    add_plugin("kbit-bad.so", "undefined-data");
    run_workers(work, NULL);
}

static void threads_run_every_op_on_the_cpu(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(row_counts); i++)
        assert_true(run_every_op(new_context(OPTIONS()), row_counts[i], &digests_when_alone[i]));
    run_workers(work_on_every_op, new_context(OPTIONS()));
}

static void a_threaded_op_works_after_fork(void **state) {
    (void)state;
    const int64_t count = 1 << 20;
    kbit_device *device = open_device(new_context(OPTIONS()), "cpu");
    assert_true(round_trip(device, 3, count, 2));
    const pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        alarm(CHILD_SECONDS);
        _exit(round_trip(device, 5, count, 2) ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(threads_share_a_context),
        FIXTURE_TEST(threads_make_and_destroy_contexts),
        FIXTURE_TEST(threads_run_every_op_on_the_cpu),
        FIXTURE_TEST(a_threaded_op_works_after_fork),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
