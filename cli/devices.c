/* kbit devices */
#include <stdlib.h>

#include "cli/commands.h"
#include "cli/inventory/gpus.h"
#include "cli/os/system.h"
#include "cli/support/device.h"
#include "cli/support/interrupt.h"
#include "cli/support/output.h"

#define CLEAR_SCREEN "\033[H\033[J"
#define ROW_FORMAT "%-12s %9s %9s %6s %6s %7s  %s"

static const double WATCH_SECONDS = 1.0;

/* False for a file that is not wanted, is shadowed or has no device. */
static bool start_plugin(kbit_context *context, int plugin, kbit_plugin_info *info) {
    return !kbit_plugin_get_info(context, plugin, info) && info->state != KBIT_PLUGIN_SHADOWED &&
           kbit_context_lists(context, info->name, ANY_DEVICE) &&
           !kbit_plugin_load(context, plugin) && !kbit_plugin_get_info(context, plugin, info);
}

static json_t *take_sample(kbit_device *selected) {
    kbit_context *context = kbit_device_context(selected);
    json_t *devices = json_array();
    for (int plugin = 0; plugin < kbit_plugin_count(context); plugin++) {
        kbit_plugin_info info = {.struct_size = sizeof info};
        if (!start_plugin(context, plugin, &info))
            continue;
        for (int index = 0; index < info.device_count; index++) {
            kbit_device *device;
            if (kbit_context_lists(context, info.name, index) &&
                !kbit_plugin_device(context, plugin, index, &device))
                json_array_append_new(devices, inventory_describe(device));
        }
    }
    kbit_context_options options = {.struct_size = sizeof options, .sysroot = ""};
    kbit_context_get_options(context, &options);
    json_t *gpus = gpus_list(options.sysroot);
    for (size_t i = 0; i < json_array_size(devices); i++)
        gpus_attach_device(gpus, json_array_get(devices, i));
    gpus_mark_preferred(gpus);
    return json_pack("{ss so so}", "selected", kbit_device_id(selected), "devices", devices, "gpus",
                     gpus);
}

static cli_quantity size_cell(const json_t *entry, const char *key, int64_t least) {
    const int64_t bytes = member_number(entry, key);
    return bytes >= least ? cli_size((double)bytes) : (cli_quantity){"-"};
}

static cli_quantity sensor_cell(const json_t *entry, const char *key, double scale,
                                const char *unit) {
    const int64_t figure = member_number(entry, key);
    cli_quantity cell = {"-"};
    if (figure >= 0)
        snprintf(cell.text, sizeof cell.text, "%.0f %s", (double)figure * scale, unit);
    return cell;
}

static void print_row(char mark, const char *id, const char *name, const json_t *entry) {
    const char *arch = member_text(entry, "arch");
    const bool unified =
        member_flag(entry, "unified") || member_is(entry, "kind", "integrated-gpu");
    cli_line(stdout, "%c " ROW_FORMAT "%s%s%s%s", mark, *id ? id : "-",
             size_cell(entry, "memory_total", 1).text, size_cell(entry, "memory_free", 0).text,
             sensor_cell(entry, "load_percent", 1, "%").text,
             sensor_cell(entry, "temperature_millicelsius", 1e-3, "C").text,
             sensor_cell(entry, "power_milliwatts", 1e-3, "W").text, name, *arch ? " (" : "", arch,
             *arch ? ")" : "", unified ? ", unified" : "");
}

static void print_table(const json_t *sample) {
    cli_line(stdout, "  " ROW_FORMAT, "device", "memory", "free", "load", "temp", "power", "name");
    size_t i;
    const json_t *entry;
    json_array_foreach(json_object_get(sample, "devices"), i, entry) {
        const char *id = member_text(entry, "id");
        print_row(member_is(sample, "selected", id) ? '*' : ' ', id, member_text(entry, "name"),
                  entry);
    }
    bool any_unused = false;
    json_array_foreach(json_object_get(sample, "gpus"), i, entry) {
        if (member_count(entry, "devices"))
            continue;
        print_row('!', member_text(entry, "bus_id"), gpu_title_of(entry).text, entry);
        any_unused = true;
    }
    if (any_unused)
        cli_line(stdout, "! is a GPU that no selected backend serves; kbit doctor says why.");
}

static int show(kbit_device *selected, bool json, bool watch) {
    json_t *sample = take_sample(selected);
    if (!sample)
        return cli_fail("out of memory");
    if (json && !watch)
        return cli_print_json(sample);
    if (json) {
        json_dumpf(sample, stdout, JSON_ENSURE_ASCII);
        putchar('\n');
    } else {
        if (watch && cli_is_terminal(stdout))
            fputs(CLEAR_SCREEN, stdout);
        print_table(sample);
    }
    json_decref(sample);
    return fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

int command_devices(int argc, char **argv) {
    bool watch = false;
    const cli_syntax syntax = {
        .description =
            "Lists the devices that work, and any other GPU. * marks the default device.",
        .options =
            (const cli_option[]){
                {"watch", NULL, "repeat each second until Ctrl-C; with --json, one line each time",
                 .flag = &watch},
                {0},
            },
    };
    const cli_arguments arguments = cli_parse(&syntax, argc, argv);
    kbit_context *context = cli_create_context(&arguments);
    if (!context)
        return EXIT_FAILURE;
    kbit_device *selected; /* not prepared: watching a GPU should take none of its memory */
    int status =
        kbit_device_open(context, NULL, &selected) ? cli_fail_from_library() : EXIT_SUCCESS;
    if (watch)
        cli_catch_interrupts();
    while (!status && !cli_interrupted()) {
        status = show(selected, arguments.json, watch);
        if (!watch)
            break;
        cli_sleep(WATCH_SECONDS);
    }
    kbit_context_destroy(context);
    return status;
}
