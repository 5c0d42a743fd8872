/* kbit doctor */
#include "cli/doctor/doctor.h"

#include <stdlib.h>

#include "cli/commands.h"
#include "cli/support/options.h"
#include "cli/support/output.h"

enum { DEFAULT_TIME_LIMIT = 15, LONGEST_TIME_LIMIT = 3600 };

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
    probe_run probe = {.backend = arguments.backend,
                       .time_limit = (int)time_limit,
                       .warnings = json_object_get(report, "warnings")};
    doctor_probe(&probe, report);
    doctor_diagnose(report, doctor_sysroot());
    const bool ok = *member_text(report, "selected") && !*member_text(report, "error");
    json_object_set_new(report, "ok", json_boolean(ok));

    const int status = ok ? EXIT_SUCCESS : EXIT_FAILURE;
    if (arguments.json)
        return cli_print_json(report) ? EXIT_FAILURE : status;
    doctor_print(report);
    json_decref(report);
    return status;
}
