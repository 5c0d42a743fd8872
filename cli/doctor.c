/* kbit doctor */
#include "cli/doctor.h"

#include <stdlib.h>

#include "cli/child.h"
#include "cli/commands.h"
#include "cli/options.h"
#include "cli/output.h"

enum { DEFAULT_TIME_LIMIT = 15, LONGEST_TIME_LIMIT = 3600 };

static void collect_log(void *user, kbit_log_level level, const char *message) {
    const examination *exam = user;
    if (level <= KBIT_LOG_WARN)
        json_array_append_new(exam->warnings, cli_json_text(message));
    else
        cli_line(stderr, "kbit: %s", message);
}

static void probe_gpus(void *sysroot) {
    child_report(gpus_list(sysroot));
}

/* In a child too, since reading the sensors of a hung GPU can block. */
static void list_gpus(const examination *exam, json_t *report, const char *sysroot) {
    const child_outcome outcome = child_run(probe_gpus, (void *)sysroot, exam->time_limit);
    if (outcome.report)
        json_object_set_new(report, "gpus", outcome.report);
    if (outcome.failure[0])
        json_array_append_new(json_object_get(report, "warnings"),
                              json_sprintf("the search for GPUs %s; for the driver's messages, "
                                           "run: sudo dmesg | tail",
                                           outcome.failure));
}

static void examine(examination *exam, json_t *report, const char *backend) {
    const char *sysroot = getenv("KBIT_SYSROOT");
    sysroot = sysroot ? sysroot : "";
    list_gpus(exam, report, sysroot);
    const kbit_context_options *options =
        KBIT_ARGS(kbit_context_options, .backend = backend, .log = collect_log, .log_user = exam);
    if (kbit_context_create(options, &exam->context) == KBIT_OK)
        doctor_probe(exam, report);
    else
        json_object_set_new(report, "error", cli_json_text(kbit_last_error()));
    kbit_context_destroy(exam->context);
    doctor_diagnose(report, sysroot);
}

int command_doctor(int argc, char **argv) {
    int64_t time_limit = DEFAULT_TIME_LIMIT;
    const cli_option options[] = {
        {"time-limit", "SECONDS", "how long a plugin may take for each step (default: 15)",
         .integer = &time_limit, .least = 1, .most = LONGEST_TIME_LIMIT},
        {0},
    };
    const cli_syntax syntax = {
        .description = "Reports the plugins and GPUs found, what failed, why, and the remedy.\n"
                       "The exit status is 0 if a device works.",
        .options = options,
    };
    const cli_arguments arguments = cli_parse(&syntax, argc, argv);

    json_t *report = json_pack("{sb sn ss s[] s[] s{} s[]}", "ok", false, "selected", "version",
                               kbit_version(), "plugins", "gpus", "variables", "warnings");
    if (!report)
        return cli_fail("out of memory");
    doctor_report_variables(report);
    examination exam = {.time_limit = (int)time_limit,
                        .warnings = json_object_get(report, "warnings")};
    examine(&exam, report, arguments.backend);
    const bool ok = *member_text(report, "selected") && !*member_text(report, "error");
    json_object_set_new(report, "ok", json_boolean(ok));

    const int status = ok ? EXIT_SUCCESS : EXIT_FAILURE;
    if (arguments.json)
        return cli_print_json(report) ? EXIT_FAILURE : status;
    doctor_print(report);
    json_decref(report);
    return status;
}
