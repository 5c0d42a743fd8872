/* The harness must pass a sound plugin, and name each fault that is planted in it. */
#include <stdlib.h>
#include <string.h>

#include "check/check.h"
#include "check/numbers.h"
#include "tests/check/faulty.h"
#include "tests/unit.h"

typedef struct {
    const char *fault, *op;
    const char *symptom; /* NULL if the run must pass */
    check_set set;
} planted;

static const planted plantings[] = {
    {"none", "quantize8,matmul,optimizer_step", NULL, CHECK_QUICK},
    {"none-large", "quantize8,matmul,optimizer_step", NULL, CHECK_LARGE},
    {"none-staged", "dequantize4,int8_rescale", NULL, CHECK_QUICK},
    {"wrong-code", "quantize8", ": codes[", CHECK_QUICK},
    {"unwritten", "quantize8", ": codes[", CHECK_QUICK},
    {"past-end", "quantize8", "codes: guard overwritten", CHECK_LARGE},
    {"before-start", "quantize8", "absmax: guard overwritten at byte -4", CHECK_LARGE},
    {"writes-input", "quantize8", "input: input overwritten at byte 0", CHECK_QUICK},
    {"narrow-index", "quantize8", "in repeat", CHECK_LARGE},
    {"ignores-stream", "quantize8", "side-stream", CHECK_QUICK},
    {"uncaptured", "quantize8", "graph", CHECK_QUICK},
    {"drops-term", "matmul", "within", CHECK_QUICK},
    {"wide-only", "matmul", "kernel=faulty-wide", CHECK_QUICK},
    {"one-unit-off", "matmul", "y: relative error", CHECK_QUICK},
    {"writes-gap", "matmul", "y: gap overwritten", CHECK_QUICK},
    {"unrepeatable", "matmul", "differs from its first run", CHECK_QUICK},
    {"trusts-workspace", "matmul", " workspace ", CHECK_QUICK},
    {"past-workspace", "matmul", "workspace: guard overwritten", CHECK_QUICK},
    {"constant-weights", "matmul", "constant-weights", CHECK_QUICK},
    {"wrong-beta", "optimizer_step", "within", CHECK_QUICK},
    {"other-noise", "optimizer_step", "differs from the portable CPU kernel", CHECK_QUICK},
    {"host-step", "optimizer_step", "device-step", CHECK_QUICK},
    {"short-list", "optimizer_step", "tensors[6", CHECK_QUICK},
    {"paged", "optimizer_step", "paged", CHECK_QUICK},
};

typedef struct {
    const char *symptom;
    int lines, matches;
} hearing;

static void hear(void *user, check_event event, const char *line) {
    hearing *heard = user;
    assert_int_equal(event, CHECK_FAILURE);
    heard->lines++;
    if (!heard->symptom)
        print_error("%s\n", line);
    else if (strstr(line, heard->symptom))
        heard->matches++;
}

static void harness_judges(void **state) {
    const planted *p = *state;
    hearing heard = {.symptom = p->symptom};
    const check_options options = {.context = {.backend = "faulty", .log_level = KBIT_LOG_ERROR},
                                   .ops = p->op,
                                   .set = p->set,
                                   .large_values = NARROW_INDEX_LIMIT,
                                   .listen = hear,
                                   .user = &heard};
    check_report report;
    setenv(FAULT_VARIABLE, p->fault, 1);
    if (check_run(&options, &report))
        fail_msg("%s", kbit_last_error());
    if (p->symptom) {
        assert_true(report.failed > 0);
        assert_true(heard.matches > 0);
        assert_in_range(heard.lines, 1, 4 * report.row_count);
    } else {
        assert_true(report.passed > 0);
        assert_int_equal(report.failed, 0);
    }
    check_report_free(&report);
}

int main(void) {
    struct CMUnitTest tests[COUNT_OF(plantings)];
    for (int i = 0; i < COUNT_OF(plantings); i++)
        tests[i] = (struct CMUnitTest){.name = plantings[i].fault,
                                       .test_func = harness_judges,
                                       .initial_state = (void *)&plantings[i]};
    return cmocka_run_group_tests_name("planted faults", tests, NULL, NULL);
}
