/* Builds one report of a model's modules and other tensors, and prints it as JSON or as a table. */
#include <math.h>

#include "cli/commands.h"
#include "cli/conversion.h"
#include "cli/device.h"

enum { BITS_PER_BYTE = 8, FORMAT_TEXT_BYTES = 48 };

typedef struct {
    kbit_checkpoint *model, *original;
    kbit_checkpoint_info info;
    kbit_device *device;
    cli_progress progress;
    json_t *report;
    int name_width;
    uint64_t bytes_done, quantized_bytes;
    int64_t parameters, quantized_parameters;
    kbit_comparison total;
} inspection;

static kbit_status unless_failed(int jansson_result) {
    return jansson_result == 0 ? KBIT_OK : kbit_set_error(KBIT_ERROR_MEMORY, "out of memory");
}

static json_t *bits_per_weight(uint64_t bytes, int64_t weights) {
    return cli_json_number(weights ? BITS_PER_BYTE * (double)bytes / (double)weights : NAN);
}

static kbit_status add_error(json_t *object, const kbit_comparison *sums) {
    const double relative =
        sums->error_squares == 0 ? 0 : sqrt(sums->error_squares / sums->original_squares);
    return unless_failed(json_object_update_new(
        object, json_pack("{s:o, s:o}", "relative_error", cli_json_number(relative), "max_error",
                          cli_json_number(sums->max_error))));
}

/* Takes over `row`, and adds the error of tensor `compared` unless that is -1. */
static kbit_status add_row(inspection *job, const char *list, json_t *row, int64_t compared) {
    job->name_width = cli_widen_column(job->name_width, cli_text_at(row, "name"));
    kbit_status status =
        unless_failed(json_array_append_new(json_object_get(job->report, list), row));
    if (status != KBIT_OK || !job->original || compared < 0)
        return status;
    cli_progress_update(&job->progress, job->bytes_done, job->info.bytes, cli_text_at(row, "name"));
    kbit_comparison sums = {.struct_size = sizeof sums};
    status = kbit_checkpoint_compare(job->model, compared, job->original, job->device, &sums);
    job->total.error_squares += sums.error_squares;
    job->total.original_squares += sums.original_squares;
    if (isnan(sums.max_error) || sums.max_error > job->total.max_error)
        job->total.max_error = sums.max_error;
    return status == KBIT_OK ? add_error(row, &sums) : status;
}

static kbit_status add_module(inspection *job, int64_t number) {
    kbit_module_info module = {.struct_size = sizeof module};
    const kbit_status status = kbit_checkpoint_get_module(job->model, number, &module);
    if (status != KBIT_OK)
        return status;
    const int64_t weights = module.n * module.k;
    job->parameters += weights;
    job->quantized_parameters += weights;
    job->quantized_bytes += module.bytes;
    job->bytes_done += module.bytes;
    // clang-format off
    json_t *row = json_pack("{s:o, s:s, s:s, s:o, s:o, s:b, s:I, s:o}",
        "name", cli_json_text(module.name),
        "format", kbit_format_name(module.format),
        "dtype", kbit_dtype_name(module.dtype),
        "shape", cli_json_shape(module.shape, module.rank),
        "block_size", module.block_size ? json_integer(module.block_size) : json_null(),
        "nested", module.nested,
        "bytes", (json_int_t)module.bytes,
        "bits_per_weight", bits_per_weight(module.bytes, weights));
    // clang-format on
    return add_row(job, "modules", row, module.codes_tensor);
}

static kbit_status add_tensor(inspection *job, int64_t number) {
    kbit_tensor_info tensor = {.struct_size = sizeof tensor};
    const kbit_status status = kbit_checkpoint_get_tensor(job->model, number, &tensor);
    if (status != KBIT_OK || tensor.module >= 0)
        return status;
    /* The shape of an unknown type is not checked against the file's size. */
    if (__builtin_add_overflow(job->parameters, tensor.count, &job->parameters))
        return kbit_set_error(KBIT_ERROR_FORMAT, "the sizes overflow at tensor '%s'", tensor.name);
    job->bytes_done += tensor.bytes;
    // clang-format off
    json_t *row = json_pack("{s:o, s:o, s:o, s:o, s:I, s:o}",
        "name", cli_json_text(tensor.name),
        "type", cli_json_text(tensor.type),
        "shape", cli_json_shape(tensor.shape, tensor.rank),
        "file", cli_json_text(tensor.file),
        "bytes", (json_int_t)tensor.bytes,
        "bits_per_weight", bits_per_weight(tensor.bytes, tensor.count));
    // clang-format on
    const bool compared = job->info.module_count == 0 && tensor.dtype && tensor.rank == 2;
    return add_row(job, "tensors", row, compared ? number : -1);
}

static kbit_status add_totals(inspection *job) {
    // clang-format off
    json_t *totals = json_pack("{s:I, s:I, s:o, s:I, s:I, s:o}",
        "parameters", (json_int_t)job->parameters,
        "bytes", (json_int_t)job->info.bytes,
        "bits_per_weight", bits_per_weight(job->info.bytes, job->parameters),
        "quantized_parameters", (json_int_t)job->quantized_parameters,
        "quantized_bytes", (json_int_t)job->quantized_bytes,
        "quantized_bits_per_weight",
        bits_per_weight(job->quantized_bytes, job->quantized_parameters));
    // clang-format on
    const kbit_status status = unless_failed(json_object_update_new(job->report, totals));
    return status == KBIT_OK && job->original ? add_error(job->report, &job->total) : status;
}

static kbit_status build_report(inspection *job) {
    kbit_status status = kbit_checkpoint_get_info(job->model, &job->info);
    if (status != KBIT_OK)
        return status;
    // clang-format off
    job->report = json_pack("{s:o, s:o, s:I, s:[], s:[]}",
        "model_type", cli_json_text(job->info.model_type),
        "architecture", cli_json_text(job->info.architecture),
        "shard_count", (json_int_t)job->info.shard_count,
        "modules", "tensors");
    // clang-format on
    job->progress = cli_progress_start("comparing", NULL);
    for (int64_t i = 0; status == KBIT_OK && i < job->info.module_count; i++)
        status = add_module(job, i);
    for (int64_t i = 0; status == KBIT_OK && i < job->info.tensor_count; i++)
        status = add_tensor(job, i);
    cli_progress_erase();
    return status == KBIT_OK ? add_totals(job) : status;
}

static void print_rows(const json_t *rows, int width) {
    size_t i;
    const json_t *row;
    json_array_foreach(rows, i, row) {
        char format[FORMAT_TEXT_BYTES];
        char bits[FORMAT_TEXT_BYTES] = "-";
        char error[FORMAT_TEXT_BYTES] = "";
        if (json_is_integer(json_object_get(row, "block_size")))
            snprintf(format, sizeof format, "%s/%.0f%s", cli_text_at(row, "format"),
                     cli_number_at(row, "block_size"),
                     json_is_true(json_object_get(row, "nested")) ? " nested" : "");
        else
            snprintf(format, sizeof format, "%s%s", cli_text_at(row, "format"),
                     cli_text_at(row, "type"));
        if (!isnan(cli_number_at(row, "bits_per_weight")))
            snprintf(bits, sizeof bits, "%.2f", cli_number_at(row, "bits_per_weight"));
        if (json_object_get(row, "relative_error"))
            snprintf(error, sizeof error, "  %6.2f%%", 100 * cli_number_at(row, "relative_error"));
        cli_line(stdout, "%-*s  %-15s %-16s %9s  %6s%s", width, cli_text_at(row, "name"), format,
                 cli_shape(json_object_get(row, "shape")).text,
                 cli_size(cli_number_at(row, "bytes")).text, bits, error);
    }
}

static void print_report(const inspection *job) {
    const json_t *report = job->report;
    const json_t *modules = json_object_get(report, "modules");
    const json_t *tensors = json_object_get(report, "tensors");
    const int width = cli_widen_column(job->name_width, "name");
    printf("%-*s  %-15s %-16s %9s  %6s%s\n", width, "name", "format", "shape", "size", "bits",
           job->original ? "    error" : "");
    print_rows(modules, width);
    print_rows(tensors, width);
    putchar('\n');
    if (*job->info.model_type)
        cli_line(stdout, "model:      %s %s", job->info.model_type, job->info.architecture);
    printf("size:       %s in %lld file%s, %lld parameters", cli_size((double)job->info.bytes).text,
           (long long)job->info.shard_count, job->info.shard_count == 1 ? "" : "s",
           (long long)job->parameters);
    if (job->parameters)
        printf(", %.2f bits each", cli_number_at(report, "bits_per_weight"));
    putchar('\n');
    if (job->quantized_parameters)
        printf("quantized:  %lld modules, %s, %.2f bits per weight\n",
               (long long)job->info.module_count, cli_size((double)job->quantized_bytes).text,
               cli_number_at(report, "quantized_bits_per_weight"));
    if (job->original)
        printf("error:      %.2f%% of the weights' norm, at most %.3g in one weight\n",
               100 * cli_number_at(report, "relative_error"), job->total.max_error);
}

static int inspect(inspection *job, const cli_arguments *arguments, const char *against) {
    if (kbit_checkpoint_open(arguments->operands[0], &job->model) != KBIT_OK ||
        (against && kbit_checkpoint_open(against, &job->original) != KBIT_OK))
        return cli_fail_from_library();
    job->device = against ? cli_open_device(arguments) : NULL;
    if (against && !job->device)
        return EXIT_FAILURE;
    if (build_report(job) != KBIT_OK)
        return cli_fail_from_library();
    if (arguments->json)
        return cli_print_json(json_incref(job->report));
    print_report(job);
    return EXIT_SUCCESS;
}

int command_inspect(int argc, char **argv) {
    const char *against = NULL;
    const cli_option options[] = {
        {"against", "ORIGINAL", "give each layer's error against that model", .text = &against},
        {0},
    };
    const cli_syntax syntax = {
        "PATH", 1, 1,
        "Lists the quantized modules and other tensors of a model folder or a .safetensors file.",
        options};
    const cli_arguments arguments = cli_parse(&syntax, argc, argv);
    inspection job = {.info = {.struct_size = sizeof job.info}};
    const int status = inspect(&job, &arguments, against);
    json_decref(job.report);
    cli_close_device(job.device);
    kbit_checkpoint_close(job.original);
    kbit_checkpoint_close(job.model);
    return status;
}
