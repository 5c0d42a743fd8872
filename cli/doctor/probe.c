/* Lists the GPUs, tries each wanted plugin, and asks the library for its choice, each in a child
 * process of its own. */
#include <stdlib.h>
#include <string.h>

#include "cli/doctor/doctor.h"
#include "cli/os/child.h"
#include "cli/support/output.h"
#include "cli/tune/tune.h"

#define UNDEFINED_SYMBOL "undefined symbol: "

typedef enum { TASK_GPUS, TASK_PLUGIN, TASK_SELECTION } task;

static void collect_log(void *user, kbit_log_level level, const char *message) {
    const probe_run *probe = user;
    if (level <= KBIT_LOG_WARN)
        json_array_append_new(probe->warnings, cli_json_text(message));
    else if (!probe->silent)
        cli_line(stderr, "kbit: %s", message);
}

static kbit_status create_context(probe_run *probe) {
    return kbit_context_create(KBIT_ARGS(kbit_context_options, .backend = probe->backend,
                                         .log = collect_log, .log_user = probe),
                               &probe->context);
}

static void set_text(json_t *object, const char *key, const char *text) {
    json_object_set_new(object, key, cli_json_text(text));
}

static void set_state(json_t *entry, kbit_plugin_state state) {
    set_text(entry, "state", kbit_plugin_state_name(state));
}

static kbit_plugin_info plugin_info(kbit_context *context, int plugin) {
    kbit_plugin_info info = {.struct_size = sizeof info};
    kbit_plugin_get_info(context, plugin, &info);
    return info;
}

/* The request says why each plugin that this process has disabled must stay so. */
static child_outcome run_task(const probe_run *probe, task work, int plugin) {
    json_t *faults = json_array();
    for (int i = 0; probe->context && i < kbit_plugin_count(probe->context); i++) {
        const kbit_plugin_info info = plugin_info(probe->context, i);
        json_array_append_new(faults,
                              cli_json_text(info.state == KBIT_PLUGIN_FAILED ? info.reason : NULL));
    }
    json_t *request = json_pack("{si si so so}", "task", work, "plugin", plugin, "backend",
                                cli_json_text(probe->backend), "faults", faults);
    const child_outcome outcome = child_run(request, probe->time_limit);
    json_decref(request);
    return outcome;
}

static json_t *describe_plugin(kbit_context *context, int plugin) {
    const kbit_plugin_info info = plugin_info(context, plugin);
    json_t *targets = json_array();
    for (const char *const *target = info.targets; target && *target; target++)
        json_array_append_new(targets, cli_json_text(*target));
    return json_pack("{ss so ss so so so so s[] s[]}", "name", info.name, "path",
                     cli_json_text(info.path), "state", kbit_plugin_state_name(info.state),
                     "reason", cli_json_text(info.reason), "remedy", cli_json_text(info.remedy),
                     "version", cli_json_text(info.version), "targets", targets, "devices",
                     "warnings");
}

/* "vendor" is null on a device with one route, and "profile" where the defaults hold. */
static json_t *describe_routes(kbit_device *device, json_t *warnings) {
    static route_profile profile;
    kbit_device_info info = {.struct_size = sizeof info};
    const char *vendor = tune_vendor_kernel(device);
    kbit_device_get_info(device, &info);
    route_profile_load(&profile, vendor ? tune_cache_folder(device) : "", &info);
    if (profile.fault) {
        char warning[2 * ROUTE_PATH_SIZE];
        snprintf(warning, sizeof warning, ROUTE_PROFILE_WARNING, profile.path, profile.fault);
        json_array_append_new(warnings, cli_json_text(warning));
    }
    return json_pack("{so so}", "vendor", cli_json_text(vendor), "profile",
                     cli_json_text(profile.count ? profile.path : NULL));
}

static void probe_plugin(probe_run *probe, int plugin) {
    kbit_context *context = probe->context;
    json_t *warnings = probe->warnings = json_array();
    const bool loaded = kbit_plugin_load(context, plugin) == KBIT_OK;
    json_t *entry = describe_plugin(context, plugin);
    if (loaded) /* otherwise the warning repeats the reason */
        json_object_set(entry, "warnings", warnings);
    child_report(entry);

    const int count = plugin_info(context, plugin).device_count;
    int working = 0;
    kbit_device *device;
    for (int i = 0; i < count && !kbit_plugin_device(context, plugin, i, &device); i++) {
        json_t *facts = inventory_describe(device);
        if (kbit_device_prepare(device) == KBIT_OK) {
            working++;
            json_object_set_new(facts, "routes", describe_routes(device, warnings));
        } else {
            set_text(facts, "error", kbit_last_error());
            set_text(entry, "reason", kbit_last_error());
            set_text(entry, "remedy",
                     "update the driver, or choose another device with KBIT_BACKEND");
        }
        json_array_append_new(json_object_get(entry, "devices"), facts);
        if (i + 1 == count && working == 0)
            set_state(entry, KBIT_PLUGIN_FAILED);
        child_report(entry);
    }
}

static void explain_missing_symbol(json_t *entry) {
    const char *found = strstr(member_text(entry, "reason"), UNDEFINED_SYMBOL);
    if (!found)
        return;
    const char *symbol = found + strlen(UNDEFINED_SYMBOL);
    member_format(entry, "missing_symbol", "%.*s", (int)strcspn(symbol, ", "), symbol);
    char *readable = demangle(member_text(entry, "missing_symbol"));
    if (readable)
        member_format(entry, "reason", "%s, which is %s", member_text(entry, "reason"), readable);
    free(readable);
}

static json_t *try_plugin(probe_run *probe, int plugin) {
    const child_outcome outcome = run_task(probe, TASK_PLUGIN, plugin);
    json_t *entry = outcome.report ? outcome.report : describe_plugin(probe->context, plugin);
    if (!outcome.failure[0]) {
        explain_missing_symbol(entry);
        return entry;
    }
    const char *path = member_text(entry, "path");
    set_state(entry, KBIT_PLUGIN_FAILED);
    json_array_clear(json_object_get(entry, "devices"));
    member_format(entry, "reason", "%s %s while it %s", path, outcome.failure,
                  outcome.report ? "prepared a device" : "started");
    member_format(entry, "remedy",
                  "any program that opens it may do the same: set KBIT_BACKEND to another backend, "
                  "update the driver, or remove %s",
                  path);
    kbit_plugin_disable(probe->context, plugin, member_text(entry, "reason"));
    return entry;
}

/* The earlier file that has a device under this name, if any. */
static const json_t *find_serving(const json_t *plugins, const char *name) {
    size_t i;
    const json_t *entry;
    json_array_foreach(plugins, i, entry) {
        if (strcmp(member_text(entry, "name"), name) == 0 &&
            json_array_size(json_object_get(entry, "devices")))
            return entry;
    }
    return NULL;
}

static json_t *report_on_plugin(probe_run *probe, const json_t *earlier, int plugin) {
    const char *name = plugin_info(probe->context, plugin).name;
    const json_t *serving = find_serving(earlier, name);
    if (!serving && kbit_context_lists(probe->context, name, ANY_DEVICE))
        return try_plugin(probe, plugin);
    json_t *entry = describe_plugin(probe->context, plugin);
    if (serving) {
        set_state(entry, KBIT_PLUGIN_SHADOWED);
        member_format(entry, "reason", "%s comes first and has a device",
                      member_text(serving, "path"));
    } else {
        set_text(entry, "reason", "the list of backends does not name it");
        member_format(entry, "remedy", "to probe it, run kbit doctor --backend %s", name);
    }
    return entry;
}

static void probe_selection(const probe_run *probe) {
    json_t *choice = json_object();
    kbit_device *device;
    if (kbit_device_open(probe->context, NULL, &device) == KBIT_OK)
        set_text(choice, "selected", kbit_device_id(device));
    else
        set_text(choice, "error", kbit_last_error());
    child_report(choice);
}

void child_work(const json_t *request) {
    const task work = (task)member_number(request, "task");
    if (work == TASK_GPUS) {
        json_t *gpus = gpus_list(doctor_sysroot());
        if (!gpus)
            _Exit(cli_fail("out of memory"));
        child_report(gpus);
        return;
    }
    /* The parent has shown what making a context logs. */
    static probe_run probe = {.silent = true};
    probe.backend = json_string_value(json_object_get(request, "backend"));
    if (create_context(&probe) != KBIT_OK)
        _Exit(cli_fail_from_library());
    size_t plugin;
    const json_t *fault;
    json_array_foreach(json_object_get(request, "faults"), plugin, fault) {
        if (json_is_string(fault))
            kbit_plugin_disable(probe.context, (int)plugin, json_string_value(fault));
    }
    probe.silent = false;
    if (work == TASK_PLUGIN)
        probe_plugin(&probe, (int)member_number(request, "plugin"));
    else
        probe_selection(&probe);
}

/* A device that cannot be prepared is still selected, and then every op on it fails. */
static void note_unusable_selection(json_t *report) {
    size_t i, j;
    const json_t *plugin, *device;
    json_array_foreach(json_object_get(report, "plugins"), i, plugin) {
        json_array_foreach(json_object_get(plugin, "devices"), j, device) {
            if (strcmp(member_text(device, "id"), member_text(report, "selected")) == 0 &&
                *member_text(device, "error"))
                set_text(report, "error", member_text(device, "error"));
        }
    }
}

static void probe_plugins(probe_run *probe, json_t *report) {
    json_t *plugins = json_object_get(report, "plugins");
    probe->warnings = NULL;
    for (int plugin = 0; plugin < kbit_plugin_count(probe->context); plugin++)
        json_array_append_new(plugins, report_on_plugin(probe, plugins, plugin));

    const child_outcome outcome = run_task(probe, TASK_SELECTION, 0);
    if (outcome.failure[0])
        member_format(report, "error", "with the plugins loaded together, one %s", outcome.failure);
    json_object_update(report, outcome.report);
    json_decref(outcome.report);
    note_unusable_selection(report);
}

/* In a child too, since reading the sensors of a hung GPU can block. */
static void list_gpus(const probe_run *probe, json_t *report) {
    const child_outcome outcome = run_task(probe, TASK_GPUS, 0);
    if (outcome.report)
        json_object_set_new(report, "gpus", outcome.report);
    if (outcome.failure[0])
        json_array_append_new(json_object_get(report, "warnings"),
                              json_sprintf("the search for GPUs %s; for the driver's messages, %s",
                                           outcome.failure, doctor_driver_log_advice));
}

void doctor_probe(probe_run *probe, json_t *report) {
    list_gpus(probe, report);
    if (create_context(probe) == KBIT_OK)
        probe_plugins(probe, report);
    else
        set_text(report, "error", kbit_last_error());
    kbit_context_destroy(probe->context);
}
