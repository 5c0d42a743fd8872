/* The doctor's report for people. */
#include <string.h>

#include "cli/doctor/doctor.h"
#include "cli/support/output.h"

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

/* A CPU has one route by nature, so it gets no line for that. */
static void print_routes(const json_t *device) {
    const json_t *routes = json_object_get(device, "routes");
    const char *profile = member_text(routes, "profile");
    if (*member_text(routes, "vendor"))
        cli_line(stdout, "    routes   in C, fused and %s, chosen by %s",
                 member_text(routes, "vendor"),
                 *profile ? profile : "the defaults until `kbit tune` is run");
    else if (routes && !member_is(device, "kind", "cpu"))
        print_detail("routes", "in C, fused only, so no profile is in use");
}

static void print_device(const json_t *device) {
    cli_line(stdout, "    %-8s %s (%s), %s", member_text(device, "id"), member_text(device, "name"),
             member_text(device, "arch"), memory_of(device).text);
    print_list("tiers", json_object_get(device, "tiers"));
    print_routes(device);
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

static cli_quantity size_of(const json_t *entry, const char *key) {
    const int64_t bytes = member_number(entry, key);
    return bytes >= 0 ? cli_size((double)bytes) : (cli_quantity){"unknown"};
}

static void print_memory(const json_t *gpu) {
    if (member_number(gpu, "memory_total") <= 0)
        return;
    const bool unified = member_flag(gpu, "unified");
    cli_line(stdout, "    memory   %s%s, advised budget %s", memory_of(gpu).text,
             unified ? " unified" : "", size_of(gpu, "advised_budget").text);
    /* Windows shows both pools of every GPU, and its users know them by the plain words. */
    const bool amdgpu = member_is(gpu, "driver", "amdgpu");
    if ((unified || !amdgpu) && member_number(gpu, "memory_shared") >= 0)
        cli_line(stdout, "    pools    %s dedicated%s, %s shared%s",
                 size_of(gpu, "memory_dedicated").text, amdgpu ? " (VRAM)" : "",
                 size_of(gpu, "memory_shared").text, amdgpu ? " (GTT)" : "");
}

static void print_finding(const json_t *finding) {
    print_detail("finding", member_text(finding, "reason"));
    print_detail("remedy", member_text(finding, "remedy"));
}

/* A server has eight GPUs with one fault, so `previous` spares the repeats. */
static void print_gpu(const json_t *gpu, const json_t *previous, bool one_of_several) {
    const json_t *unified = json_object_get(gpu, "unified");
    cli_line(stdout, "  %s%s%s", gpu_title_of(gpu).text,
             json_is_null(unified)   ? ""
             : json_is_true(unified) ? ", integrated"
                                     : ", discrete",
             one_of_several && member_flag(gpu, "preferred") ? ", preferred" : "");
    print_detail("arch", member_text(gpu, "arch"));
    print_detail("address", member_text(gpu, "bus_id"));
    const char *version = member_text(gpu, "driver_version");
    if (*member_text(gpu, "driver"))
        cli_line(stdout, "    driver   %s%s%s", member_text(gpu, "driver"), *version ? " " : "",
                 version);
    print_memory(gpu);
    if (member_number(gpu, "partitions") > 1)
        cli_line(stdout, "    split    into %d partitions", (int)member_number(gpu, "partitions"));
    print_list("devices", json_object_get(gpu, "devices"));
    const json_t *findings = json_object_get(gpu, "findings");
    if (json_array_size(findings) && json_equal(findings, json_object_get(previous, "findings")))
        print_detail("finding", "the same as above");
    else
        print_each(findings, print_finding);
}

static void print_gpus(const json_t *gpus) {
    const size_t count = json_array_size(gpus);
    printf("\nGPUs that the system shows:%s\n", count ? "" : " none");
    for (size_t i = 0; i < count; i++)
        print_gpu(json_array_get(gpus, i), i ? json_array_get(gpus, i - 1) : NULL, count > 1);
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
    print_gpus(json_object_get(report, "gpus"));
    print_variables(json_object_get(report, "variables"));
    if (json_array_size(json_object_get(report, "warnings")))
        print_section("Warnings", json_object_get(report, "warnings"), print_warning);
    putchar('\n');
    if (*member_text(report, "error"))
        cli_line(stdout, "Not working: %s", member_text(report, "error"));
    else
        cli_line(stdout, "Selected: %s", member_text(report, "selected"));
}
