#include "check/check.h"
#include "cli/commands.h"
#include "cli/os/system.h"
#include "cli/support/options.h"
#include "cli/support/output.h"

/* The lines of a --json run; both NULL otherwise. */
typedef struct {
    json_t *failures, *skipped;
} transcript;

static void hear(void *user, check_event event, const char *line) {
    const transcript *lines = user;
    json_t *list = event == CHECK_FAILURE ? lines->failures : lines->skipped;
    if (list) {
        json_array_append_new(list, cli_json_text(line));
        return;
    }
    cli_line(stdout, "%s %s", event == CHECK_FAILURE ? "FAIL" : "skipped", line);
    fflush(stdout); /* a faulty kernel may yet end the process */
}

static json_t *report_json(const check_report *report, uint64_t seed, const transcript *lines) {
    json_t *kernels = json_array();
    for (int i = 0; i < report->row_count; i++) {
        const check_row *row = &report->rows[i];
        json_array_append_new(kernels, json_pack("{ss so so sI sI}", "op", kbit_op_name(row->op),
                                                 "tier", cli_json_text(row->tier), "kernel",
                                                 cli_json_text(row->kernel), "passed",
                                                 (json_int_t)row->passed, "failed",
                                                 (json_int_t)row->failed));
    }
    return json_pack("{sb so so sI sI sI so sO sO}", "ok", report->failed == 0, "device",
                     cli_json_text(report->device), "name", cli_json_text(report->device_name),
                     "seed", (json_int_t)seed, "passed", (json_int_t)report->passed, "failed",
                     (json_int_t)report->failed, "kernels", kernels, "failures", lines->failures,
                     "skipped", lines->skipped);
}

/* The items with commas between them; NULL for none, or without memory. */
static char *joined(const cli_list *list) {
    char *text = NULL;
    for (int i = 0; i < list->count; i++) {
        char *longer = NULL;
        if (asprintf(&longer, "%s,%s", text ? text : "", list->items[i]) < 0)
            longer = NULL;
        free(text);
        text = longer;
    }
    return text;
}

static int run_checks(const cli_arguments *arguments, check_options options) {
    transcript lines = {0};
    check_report report;
    int status = EXIT_SUCCESS;
    if (arguments->json)
        lines = (transcript){json_array(), json_array()};
    /* Thousands of short ops alternate with serial work. Threads that spin between them make the
     * run ten times longer on a busy machine. */
    cli_default_variable("OMP_WAIT_POLICY", "passive");
    options.context.backend = arguments->backend;
    options.listen = hear;
    options.user = &lines;
    const kbit_status started = check_run(&options, &report);
    if (started == KBIT_ERROR_ARGUMENT)
        status = cli_usage_error(arguments, "%s", kbit_last_error());
    else if (started)
        status = cli_fail_from_library();
    else if (arguments->json)
        status = cli_print_json(report_json(&report, options.seed, &lines));
    else
        check_report_print(&report, stdout);
    if (report.failed)
        status = EXIT_FAILURE;
    check_report_free(&report);
    json_decref(lines.failures);
    json_decref(lines.skipped);
    return status;
}

int command_check(int argc, char **argv) {
    cli_list ops = {0};
    cli_list tiers = {0};
    cli_list formats = {0};
    bool quick = false;
    bool sparse = false;
    bool large = false;
    int64_t seed = 0;
    const cli_option options[] = {
        {"op", "NAME", "check only this op; may be repeated, or a list", .list = &ops},
        {"tier", "NAME", "check only this kernel tier; likewise", .list = &tiers},
        {"format", "NAME", "check only this weight format; likewise", .list = &formats},
        {"quick", NULL, "few cases that reach every kernel", .flag = &quick},
        {"sparse", NULL, "fewer still, for a slow tool such as a race checker", .flag = &sparse},
        {"large", NULL, "each op on more than 2^31 values instead", .flag = &large},
        {"seed", "N", "other data and other variants (default 0)", .integer = &seed, .least = 0,
         .most = INT64_MAX},
        {0}};
    const cli_syntax syntax = {
        .description = "Runs every op of a backend against the reference, at each kernel tier.",
        .options = options};
    const cli_arguments arguments = cli_parse(&syntax, argc, argv);
    char *op_names = joined(&ops);
    char *tier_names = joined(&tiers);
    char *format_names = joined(&formats);
    const check_options chosen = {.ops = op_names,
                                  .tiers = tier_names,
                                  .formats = format_names,
                                  .set = quick    ? CHECK_QUICK
                                         : sparse ? CHECK_SPARSE
                                         : large  ? CHECK_LARGE
                                                  : CHECK_DEFAULT,
                                  .seed = (uint64_t)seed};
    const int status =
        quick + sparse + large > 1
            ? cli_usage_error(&arguments, "choose one of --quick, --sparse and --large")
            : run_checks(&arguments, chosen);
    free(op_names);
    free(tier_names);
    free(format_names);
    free((void *)ops.items);
    free((void *)tiers.items);
    free((void *)formats.items);
    return status;
}
