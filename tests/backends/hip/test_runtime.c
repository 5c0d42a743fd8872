/* What the harness does not ask of a runtime: unified memory, budgets, and manners towards the
 * application. STAND_IN_GPUS is two APUs. */
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/backends/hip/stand_in.h"
#include "tests/unit.h"

#define BUDGET ((size_t)1 << 30)
#define PAST_THE_CARVE_OUT ((size_t)600 << 20)

static kbit_context *context;
static kbit_device *first, *second;

static int open_devices(void **state) {
    (void)state;
    return kbit_context_create(KBIT_ARGS(kbit_context_options, .memory_budget = BUDGET),
                               &context) ||
           kbit_device_open(context, "hip:0", &first) ||
           kbit_device_open(context, "hip:1", &second);
}

static int close_devices(void **state) {
    (void)state;
    kbit_context_destroy(context);
    return 0;
}

static void *allocate(kbit_device *device, kbit_memory_kind kind, size_t bytes) {
    void *memory = NULL;
    assert_int_equal(kbit_alloc(device, kind, bytes, &memory), KBIT_OK);
    return memory;
}

/* Multiplies [2, 3] by [5, 7], with every operand in `memory`. */
static kbit_status multiply(kbit_device *device, float *memory) {
    return kbit_matmul(device,
                       KBIT_ARGS(kbit_matmul_args, .dtype = KBIT_F32, .m = 1, .n = 1, .k = 2,
                                 .x = memory, .w = memory + 2, .y = memory + 4),
                       NULL);
}

static const float operands[] = {2, 3, 5, 7, 0};

static void host_memory_needs_no_copy(void **state) {
    float *memory = allocate(first, KBIT_MEMORY_HOST, sizeof operands);
    (void)state;
    memcpy(memory, operands, sizeof operands);
    assert_int_equal(multiply(first, memory), KBIT_OK);
    assert_true(memory[4] == 0); /* the stream has not been waited for */
    assert_int_equal(kbit_stream_synchronize(first, NULL), KBIT_OK);
    assert_true(memory[4] == 31);
    assert_int_equal(kbit_free(first, memory), KBIT_OK);
}

static void device_memory_is_hidden_from_the_host(void **state) {
    char *memory = allocate(first, KBIT_MEMORY_DEVICE, 1);
    int status = 0;
    (void)state;
    const pid_t child = fork();
    if (child == 0) {
        signal(SIGSEGV, SIG_DFL);
        _exit(*(volatile char *)memory);
    }
    waitpid(child, &status, 0);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
    kbit_free(first, memory);
}

static void the_shared_pool_serves_up_to_the_budget(void **state) {
    void *memory = allocate(first, KBIT_MEMORY_DEVICE, PAST_THE_CARVE_OUT);
    void *more = NULL;
    (void)state;
    assert_int_equal(hipGetLastError(), HIP_SUCCESS);
    assert_int_equal(kbit_alloc(first, KBIT_MEMORY_DEVICE, PAST_THE_CARVE_OUT, &more),
                     KBIT_ERROR_MEMORY);
    assert_non_null(strstr(kbit_last_error(), "budget"));
    assert_int_equal(kbit_free(first, memory), KBIT_OK);
}

static void foreign_pointers_are_refused(void **state) {
    float ordinary[5] = {0};
    float *elsewhere = allocate(second, KBIT_MEMORY_DEVICE, sizeof ordinary);
    (void)state;
    assert_int_equal(multiply(first, ordinary), KBIT_ERROR_ARGUMENT);
    assert_int_equal(multiply(first, elsewhere), KBIT_ERROR_ARGUMENT);
    assert_non_null(strstr(kbit_last_error(), "hip:0 cannot reach"));
    assert_int_equal(hipGetLastError(), HIP_SUCCESS);
    assert_int_equal(multiply(second, elsewhere), KBIT_OK);
    assert_int_equal(current_gpu(), 0);
    kbit_free(second, elsewhere);
}

static void events_order_streams(void **state) {
    float *memory = allocate(first, KBIT_MEMORY_DEVICE, sizeof operands);
    kbit_stream side = NULL;
    kbit_event *done = NULL;
    float product = 0;
    double seconds = -1;
    (void)state;
    assert_false(kbit_stream_create(first, &side) || kbit_event_create(first, &done) ||
                 kbit_upload(first, memory, operands, sizeof operands, NULL) ||
                 multiply(first, memory) || kbit_event_record(done, NULL) ||
                 kbit_stream_wait(first, side, done) ||
                 kbit_download(first, &product, memory + 4, sizeof product, side) ||
                 kbit_event_elapsed(done, done, &seconds));
    assert_true(product == 31 && seconds == 0);
    kbit_event_destroy(done);
    kbit_stream_destroy(first, side);
    kbit_free(first, memory);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(host_memory_needs_no_copy),
        cmocka_unit_test(device_memory_is_hidden_from_the_host),
        cmocka_unit_test(the_shared_pool_serves_up_to_the_budget),
        cmocka_unit_test(foreign_pointers_are_refused),
        cmocka_unit_test(events_order_streams),
    };
    return cmocka_run_group_tests_name("hip runtime", tests, open_devices, close_devices);
}
