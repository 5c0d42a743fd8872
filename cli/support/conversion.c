#include "cli/support/conversion.h"

#include <math.h>
#include <string.h>

#include "cli/support/device.h"
#include "cli/support/interrupt.h"
#include "cli/support/sources.h"

enum { WIDEST_COLUMN = 72 };

static int show_progress(void *user, uint64_t done, uint64_t total, const char *item) {
    cli_conversion *conversion = user;
    cli_progress_update(&conversion->progress, done, total, item);
    return cli_interrupted();
}

static void note_left_out(void *user, const char *name) {
    cli_conversion *conversion = user;
    if (json_array_append_new(conversion->left_out, cli_json_text(name)) == 0)
        return;
    json_decref(conversion->left_out);
    conversion->left_out = NULL; /* which fails the report */
}

int cli_conversion_open(cli_conversion *conversion, const cli_arguments *arguments,
                        const cli_request *request) {
    *conversion = (cli_conversion){
        .source_name = arguments->operands[0],
        .source_path = arguments->operands[0],
        .destination = {.struct_size = sizeof conversion->destination,
                        .path = arguments->operands[1],
                        .flags = request->force ? KBIT_DESTINATION_REPLACE : 0,
                        .progress = show_progress,
                        .left_out = note_left_out,
                        .user = conversion},
        .left_out = json_array(),
    };
    if (cli_locate_model(&conversion->source_path, &conversion->room) != KBIT_OK ||
        cli_open_sources(conversion, request) != KBIT_OK)
        return cli_fail_from_library();
    conversion->device = cli_open_device(arguments);
    cli_catch_interrupts();
    conversion->progress = cli_progress_start(request->label, NULL);
    return conversion->device ? EXIT_SUCCESS : EXIT_FAILURE;
}

void cli_conversion_close(cli_conversion *conversion) {
    json_decref(conversion->left_out);
    cli_close_device(conversion->device);
    for (int i = 0; i < conversion->source_count; i++) {
        kbit_checkpoint_close(conversion->sources[i].model);
        free(conversion->sources[i].path);
    }
}

int cli_conversion_fail_report(const cli_conversion *conversion, const char *reason) {
    return cli_fail("%s is complete, but its report failed: %s", conversion->destination.path,
                    reason           ? reason
                    : ferror(stdout) ? "cannot write it"
                                     : "out of memory");
}

json_t *cli_conversion_report(const cli_conversion *conversion) {
    const double seconds = cli_now() - conversion->progress.started;
    cli_progress_erase();
    int64_t modules = 0;
    uint64_t bytes = 0;
    uint64_t source_bytes = 0;
    for (int i = 0; i < conversion->source_count; i++) {
        const cli_source *source = &conversion->sources[i];
        kbit_checkpoint_info written = {.struct_size = sizeof written};
        if (cli_written_info(conversion, source, &written) != KBIT_OK) {
            cli_conversion_fail_report(conversion, kbit_last_error());
            return NULL;
        }
        modules += written.module_count ? written.module_count : source->info.module_count;
        bytes += written.bytes;
        source_bytes += source->info.bytes;
    }
    // clang-format off
    json_t *report = json_pack("{s:o, s:s, s:I, s:I, s:I, s:f, s:O}",
        "destination", cli_json_text(conversion->destination.path),
        "device", kbit_device_id(conversion->device),
        "module_count", (json_int_t)modules,
        "source_bytes", (json_int_t)source_bytes,
        "bytes", (json_int_t)bytes,
        "seconds", seconds,
        "left_out", conversion->left_out);
    // clang-format on
    if (!report)
        cli_conversion_fail_report(conversion, NULL);
    return report;
}

void cli_conversion_print(const json_t *report) {
    size_t i;
    const json_t *name;
    json_array_foreach(json_object_get(report, "left_out"), i, name) {
        cli_line(stdout, "not copied: %s", json_string_value(name));
    }
    cli_line(stdout, "wrote %s: %s of tensors, from %s, in %s on %s",
             cli_text_at(report, "destination"), cli_size(cli_number_at(report, "bytes")).text,
             cli_size(cli_number_at(report, "source_bytes")).text,
             cli_duration(cli_number_at(report, "seconds")).text, cli_text_at(report, "device"));
}

const char *cli_text_at(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

double cli_number_at(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

json_t *cli_json_shape(const int64_t *shape, int rank) {
    json_t *sizes = json_array();
    for (int i = 0; i < rank; i++)
        if (json_array_append_new(sizes, json_integer(shape[i])) != 0) {
            json_decref(sizes);
            return NULL;
        }
    return sizes;
}

cli_shape_text cli_shape(const int64_t *sizes, int rank) {
    cli_shape_text shape = {"scalar"};
    for (int i = 0; i < rank; i++) {
        const size_t used = i ? strlen(shape.text) : 0;
        snprintf(shape.text + used, sizeof shape.text - used, "%s%lld", i ? " x " : "",
                 (long long)sizes[i]);
    }
    return shape;
}

int cli_widen_column(int width, const char *text) {
    const size_t length = strlen(text);
    return length > (size_t)width && length <= WIDEST_COLUMN ? (int)length : width;
}
