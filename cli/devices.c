/* kbit devices */
#include <string.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/device.h"
#include "cli/interrupt.h"
#include "cli/inventory.h"
#include "cli/output.h"

#define CLEAR_SCREEN "\033[H\033[J"
#define ROW_FORMAT "%-10s %9s %9s %6s %6s %7s  %s"

static const double WATCH_SECONDS = 1.0;

/* False for a file that is not wanted, is shadowed or has no device. */
static bool start_plugin(kbit_context *context, int plugin, kbit_plugin_info *info) {
    return !kbit_plugin_get_info(context, plugin, info) && info->state != KBIT_PLUGIN_SHADOWED &&
           inventory_wants(context, info->name, ANY_DEVICE) && !kbit_plugin_load(context, plugin) &&
           !kbit_plugin_get_info(context, plugin, info);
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
            if (inventory_wants(context, info.name, index) &&
                !kbit_plugin_device(context, plugin, index, &device))
                json_array_append_new(devices, inventory_describe(device));
        }
    }
    return json_pack("{ss so}", "selected", kbit_device_id(selected), "devices", devices);
}

/* `unit` NULL is bytes. */
static cli_quantity cell(const json_t *device, const char *key, double scale, const char *unit) {
    const json_t *figure = json_object_get(device, key);
    cli_quantity text = {"-"};
    if (figure && unit)
        snprintf(text.text, sizeof text.text, "%.0f %s", json_number_value(figure) * scale, unit);
    return figure && !unit ? cli_size(json_number_value(figure)) : text;
}

static void print_table(const json_t *sample) {
    cli_line(stdout, "  " ROW_FORMAT, "device", "memory", "free", "load", "temp", "power", "name");
    size_t i;
    const json_t *device;
    json_array_foreach(json_object_get(sample, "devices"), i, device) {
        const char *id = member_text(device, "id");
        cli_line(stdout, "%c " ROW_FORMAT " (%s)",
                 strcmp(id, member_text(sample, "selected")) == 0 ? '*' : ' ', id,
                 cell(device, "memory_total", 1, NULL).text,
                 cell(device, "memory_free", 1, NULL).text,
                 cell(device, "load_percent", 1, "%").text,
                 cell(device, "temperature_millicelsius", 1e-3, "C").text,
                 cell(device, "power_milliwatts", 1e-3, "W").text, member_text(device, "name"),
                 member_text(device, "arch"));
    }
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
        if (watch && isatty(STDOUT_FILENO))
            fputs(CLEAR_SCREEN, stdout);
        print_table(sample);
    }
    json_decref(sample);
    return fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

int command_devices(int argc, char **argv) {
    bool watch = false;
    const cli_syntax syntax = {
        .description = "Lists the devices that work. * marks the default one.",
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
