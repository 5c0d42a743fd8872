/* The doctor's report for people. */
#include <string.h>

#include "cli/doctor.h"
#include "cli/output.h"

enum { LIST_CAPACITY = 1024 };

typedef void entry_printer(const json_t *entry);

static void print_each(const json_t *array, entry_printer *print) {
    for (size_t i = 0; i < json_array_size(array); i++)
        print(json_array_get(array, i));
}

static void print_detail(const char *label, const char *text) {
    if (*text)
        cli_line(stdout, "    %-9s%s", label, text);
}

static void print_list(const char *label, const json_t *texts) {
    char list[LIST_CAPACITY] = "";
    for (size_t i = 0; i < json_array_size(texts); i++) {
        const size_t used = strlen(list);
        snprintf(list + used, sizeof list - used, "%s%s", i ? ", " : "",
                 json_string_value(json_array_get(texts, i)));
    }
    print_detail(label, list);
}

static cli_quantity memory_of(const json_t *entry) {
    const double bytes = json_number_value(json_object_get(entry, "memory_total"));
    return bytes > 0 ? cli_size(bytes) : (cli_quantity){"memory unknown"};
}

static void print_device(const json_t *device) {
    cli_line(stdout, "    %-8s %s (%s), %s", member_text(device, "id"), member_text(device, "name"),
             member_text(device, "arch"), memory_of(device).text);
    print_list("tiers", json_object_get(device, "tiers"));
}

static void print_plugin_warning(const json_t *warning) {
    print_detail("warning", json_string_value(warning));
}

static void print_plugin(const json_t *plugin) {
    cli_line(stdout, "  %s: %s", member_text(plugin, "name"), member_text(plugin, "state"));
    print_detail("file", member_text(plugin, "path"));
    print_list("targets", json_object_get(plugin, "targets"));
    print_each(json_object_get(plugin, "devices"), print_device);
    print_detail("reason", member_text(plugin, "reason"));
    print_detail("remedy", member_text(plugin, "remedy"));
    print_each(json_object_get(plugin, "warnings"), print_plugin_warning);
}

static void print_gpu(const json_t *gpu) {
    cli_line(stdout, "  %s %s: %s%s", member_text(gpu, "vendor"), member_text(gpu, "pci_id"),
             memory_of(gpu).text, json_is_true(json_object_get(gpu, "unified")) ? ", unified" : "");
    print_detail("arch", member_text(gpu, "arch"));
    print_detail("address", member_text(gpu, "bus_id"));
    print_detail("driver", member_text(gpu, "driver"));
}

static void print_warning(const json_t *warning) {
    cli_line(stdout, "  %s", json_string_value(warning));
}

static void print_section(const char *title, const json_t *entries, entry_printer *print) {
    printf("\n%s:%s\n", title, json_array_size(entries) ? "" : " none");
    print_each(entries, print);
}

static void print_variables(json_t *variables) {
    printf("\nVariables:%s\n", json_object_size(variables) ? "" : " none set");
    const char *name;
    json_t *value;
    json_object_foreach(variables, name, value) {
        cli_line(stdout, "  %s=%s", name, json_string_value(value));
    }
}

void doctor_print(const json_t *report) {
    cli_line(stdout, "kbit %s", member_text(report, "version"));
    print_section("Plugins", json_object_get(report, "plugins"), print_plugin);
    print_section("GPUs that the system shows", json_object_get(report, "gpus"), print_gpu);
    print_variables(json_object_get(report, "variables"));
    if (json_array_size(json_object_get(report, "warnings")))
        print_section("Warnings", json_object_get(report, "warnings"), print_warning);
    putchar('\n');
    if (*member_text(report, "error"))
        cli_line(stdout, "Not working: %s", member_text(report, "error"));
    else
        cli_line(stdout, "Selected: %s", member_text(report, "selected"));
}
