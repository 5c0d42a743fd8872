/* The plugin passes `kbit check` on the stand-in that this program is linked with.
 * Arguments: full or quick, the tier, and optionally the ops. */
#include <string.h>

#include "check/check.h"
#include "tests/backends/hip/stand_in.h"
#include "tests/unit.h"

static check_options options;
static int complaints;

/* A family that fails its self-test would pass on the portable kernels, with only a warning. */
static void hear_warning(void *user, kbit_log_level level, const char *message) {
    (void)user, (void)level;
    print_error("%s\n", message);
    complaints++;
}

static void hear_event(void *user, check_event event, const char *line) {
    (void)event;
    hear_warning(user, KBIT_LOG_WARN, line);
}

static void passes(void **state) {
    check_report report;
    bool tier_ran = strcmp(options.tiers, "portable") == 0;
    (void)state;
    assert_non_null(gpu_at(0));
    if (check_run(&options, &report))
        fail_msg("%s", kbit_last_error());
    for (int i = 0; i < report.row_count; i++)
        tier_ran |= strncmp(report.rows[i].kernel, options.tiers, strlen(options.tiers)) == 0;
    const check_report counts = report;
    check_report_free(&report);
    assert_int_equal(counts.failed, 0);
    assert_int_equal(complaints, 0);
    assert_true(counts.passed > 0 && tier_ran);
}

int main(int argc, char **argv) {
    if (argc < 3)
        return 2;
    options = (check_options){
        .context = {.backend = "hip", .log_level = KBIT_LOG_WARN, .log = hear_warning},
        .set = strcmp(argv[1], "full") == 0 ? CHECK_DEFAULT : CHECK_QUICK,
        .tiers = argv[2],
        .ops = argv[3],
        .listen = hear_event};
    const struct CMUnitTest tests[] = {cmocka_unit_test(passes)};
    return cmocka_run_group_tests_name("hip check", tests, NULL, NULL);
}
