/* kbit doctor */
#include "cli/doctor.h"

#include <string.h>

#include "cli/commands.h"
#include "cli/options.h"
#include "cli/output.h"

enum { DEFAULT_TIME_LIMIT = 15, LONGEST_TIME_LIMIT = 3600, LONGEST_VALUE = 1000 };

/* People paste the report in public, so it shows no variable but these. */
static const char *const known_variables[] = {
    "KBIT_BACKEND",
    "BNB_BACKEND",
    "KBIT_PLUGIN_PATH",
    "KBIT_KERNELS",
    "KBIT_NUM_THREADS",
    "KBIT_LOG",
    "KBIT_SYSROOT",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "ROCM_PATH",
    "HIP_PATH",
    "HSA_OVERRIDE_GFX_VERSION",
    "OMP_NUM_THREADS",
    "LD_LIBRARY_PATH",
    NULL,
};

static void collect_log(void *user, kbit_log_level level, const char *message) {
    const examination *exam = user;
    if (level <= KBIT_LOG_WARN)
        json_array_append_new(exam->warnings, cli_json_text(message));
    else
        cli_line(stderr, "kbit: %s", message);
}

static void report_variables(json_t *report) {
    for (const char *const *name = known_variables; *name; name++) {
        const char *value = getenv(*name);
        if (!value)
            continue;
        char shown[LONGEST_VALUE + sizeof "..."];
        snprintf(shown, sizeof shown, "%.*s%s", LONGEST_VALUE, value,
                 strlen(value) > LONGEST_VALUE ? "..." : "");
        json_object_set_new(json_object_get(report, "variables"), *name, cli_json_text(shown));
        if (strstr(*name, "_VISIBLE_DEVICES") && (!*value || strcmp(value, "-1") == 0))
            json_array_append_new(json_object_get(report, "warnings"),
                                  json_sprintf("%s is %s, which hides every GPU; to use one, run: "
                                               "unset %s",
                                               *name, *value ? value : "empty", *name));
    }
}

static void examine(examination *exam, json_t *report, const char *backend) {
    const char *sysroot = getenv("KBIT_SYSROOT");
    json_object_set_new(report, "gpus", doctor_list_gpus(sysroot ? sysroot : ""));
    const kbit_context_options *options =
        KBIT_ARGS(kbit_context_options, .backend = backend, .log = collect_log, .log_user = exam);
    if (kbit_context_create(options, &exam->context) == KBIT_OK)
        doctor_probe(exam, report);
    else
        json_object_set_new(report, "error", cli_json_text(kbit_last_error()));
    kbit_context_destroy(exam->context);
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
    report_variables(report);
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
