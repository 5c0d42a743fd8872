/* Every op of the backend in the first argument (or KBIT_BACKEND) passes the harness. */
#include <stdlib.h>
#include <string.h>

#include "check/check.h"
#include "tests/unit.h"

/* --large scaled down, so that its own machinery is tested everywhere. */
enum { SMALL_LARGE_VALUES = 1 << 17 };

static const char *backend;

static void hear(void *user, check_event event, const char *line) {
    (void)user;
    print_error("%s %s\n", event == CHECK_FAILURE ? "FAIL" : "skipped", line);
}

/* A machine may lack a GPU, but never its CPU. */
static void require_device(void) {
    kbit_context *context = NULL;
    kbit_device *device = NULL;
    assert_int_equal(
        kbit_context_create(KBIT_ARGS(kbit_context_options, .backend = backend), &context),
        KBIT_OK);
    const kbit_status status = kbit_device_open(context, NULL, &device);
    char reason[CHECK_LINE_SIZE];
    snprintf(reason, sizeof reason, "%s", kbit_last_error());
    kbit_context_destroy(context);
    if (status == KBIT_ERROR_NO_DEVICE && backend && strcmp(backend, "cpu") != 0) {
        print_message("needs a GPU: %s\n", reason);
        skip();
    }
    if (status)
        fail_msg("%s", reason);
}

static void passes(const char *ops, check_set set) {
    const check_options options = {.context.backend = backend,
                                   .ops = ops,
                                   .set = set,
                                   .large_values = SMALL_LARGE_VALUES,
                                   .listen = hear};
    check_report report;
    require_device();
    if (check_run(&options, &report))
        fail_msg("%s", kbit_last_error());
    const check_report counts = report;
    check_report_free(&report);
    assert_int_equal(counts.failed, 0);
    assert_true(counts.passed > 0);
}

static void op_passes(void **state) {
    passes(*state, CHECK_DEFAULT);
}

static void quick_set_passes(void **state) {
    (void)state;
    passes(NULL, CHECK_QUICK);
}

static void tiled_cases_pass(void **state) {
    (void)state;
    passes(NULL, CHECK_LARGE);
}

int main(int argc, char **argv) {
#define OP_TEST(constant, op) {.name = #op, .test_func = op_passes, .initial_state = #op},
    const struct CMUnitTest tests[] = {KBIT_OPS(OP_TEST) cmocka_unit_test(quick_set_passes),
                                       cmocka_unit_test(tiled_cases_pass)};
    backend = argc > 1 ? argv[1] : NULL;
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    return cmocka_run_group_tests_name("harness", tests, NULL, NULL);
}
