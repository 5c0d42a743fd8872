#include "cli/support/device.h"

#include "cli/support/output.h"

static void log_line(void *user, kbit_log_level level, const char *message) {
    (void)user;
    if (level == KBIT_LOG_ERROR)
        cli_fail("%s", message);
    else if (level == KBIT_LOG_WARN)
        cli_warn("%s", message);
    else
        cli_line(stderr, "kbit: %s", message);
}

kbit_context *cli_create_context(const cli_arguments *arguments) {
    kbit_context *context = NULL;
    if (kbit_context_create(
            KBIT_ARGS(kbit_context_options, .backend = arguments->backend, .log = log_line),
            &context))
        cli_fail_from_library();
    return context;
}

kbit_device *cli_open_device(const cli_arguments *arguments) {
    kbit_context *context = cli_create_context(arguments);
    if (!context)
        return NULL;
    kbit_device *device;
    if (kbit_device_open(context, NULL, &device) || kbit_device_prepare(device)) {
        cli_fail_from_library();
        kbit_context_destroy(context);
        return NULL;
    }
    return device;
}

void cli_close_device(kbit_device *device) {
    if (device)
        kbit_context_destroy(kbit_device_context(device));
}
