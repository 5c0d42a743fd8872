#include "tests/fuzz/examine.h"

#include <string.h>

#include "cli/doctor/doctor.h"

static void check_line(void *user, kbit_log_level level, const char *message) {
    (void)user, (void)level;
    EXPECT(*message);
}

static bool describe_device(kbit_context *context) {
    for (int i = 0; i < kbit_plugin_count(context); i++) {
        kbit_plugin_info plugin = {.struct_size = sizeof plugin};
        EXPECT(kbit_plugin_get_info(context, i, &plugin) == KBIT_OK);
        if (strcmp(plugin.name, "cpu") != 0)
            EXPECT(kbit_plugin_disable(context, i, NULL) == KBIT_OK);
    }
    kbit_device *device;
    if (!accepted(kbit_device_open(context, NULL, &device)))
        return false;
    EXPECT(kbit_context_lists(context, "cpu", 0));
    json_t *entry = inventory_describe(device);
    EXPECT(member_number(entry, "compute_units") >= 1 && member_count(entry, "tiers") >= 1);
    json_decref(entry);
    return true;
}

int examine_machine(const char *sysroot) {
    json_t *report = json_pack("{s[] so s{} s[]}", "plugins", "gpus", gpus_list(sysroot),
                               "variables", "warnings");
    EXPECT(report);
    doctor_report_variables(report);
    doctor_diagnose(report, sysroot);
    EXPECT(json_dumpb(report, NULL, 0, 0) > 0); /* fails on text that is not UTF-8 */
    const int gpus = (int)member_count(report, "gpus");
    json_decref(report);

    kbit_context *context;
    const bool works =
        accepted(kbit_context_create(
            KBIT_ARGS(kbit_context_options, .sysroot = sysroot, .log = check_line), &context)) &&
        describe_device(context);
    kbit_context_destroy(context);
    return works ? gpus : -1;
}
