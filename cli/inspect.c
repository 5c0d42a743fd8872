/* Lists a model's modules and other tensors, as JSON or as a table. One walk adds up the totals and
 * a second prints, so that no row is kept. */
#include <math.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/support/conversion.h"
#include "cli/support/device.h"
#include "cli/support/experts.h"

enum { BITS_PER_BYTE = 8, FORMAT_TEXT_BYTES = 80, FORMAT_WIDTH = 15, MATRICES_PER_EXPERT = 8 };

#define JSON_STYLE (JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9))

/* A line of the table. It stands for the same matrix of all experts in a layer, or for one row. */
typedef struct {
    const char *name; /* of its first row */
    char format[FORMAT_TEXT_BYTES];
    cli_shape_text shape;
    int64_t rows, weights;
    uint64_t bytes;
    bool is_compared;
    kbit_comparison error;
} table_line;

typedef struct {
    kbit_checkpoint *model, *original;
    kbit_checkpoint_info info;
    kbit_device *device;
    cli_progress progress;
    int name_width, format_width;
    const char *format; /* of all modules, or "mixed"; NULL if there is none */
    uint64_t bytes_done, quantized_bytes;
    int64_t parameters, quantized_parameters, rows_printed;
    uint64_t expert_bytes;
    int64_t expert_parameters;
    table_line lines[MATRICES_PER_EXPERT]; /* not printed yet */
    int line_count;
    kbit_comparison total;
    kbit_comparison *errors; /* with an original, one for each tensor */
} inspection;

/* A module, or a tensor that is part of none. */
typedef struct {
    const char *name;
    const int64_t *shape;
    int rank;
    int64_t weights;
    uint64_t bytes;
    const kbit_module_info *module; /* one of these two is NULL */
    const kbit_tensor_info *tensor;
    kbit_comparison *error; /* NULL if it is not compared */
} row;

typedef kbit_status row_visitor(inspection *job, const row *entry);

static kbit_status each_module(inspection *job, row_visitor *visit) {
    kbit_status status = KBIT_OK;
    for (int64_t i = 0; status == KBIT_OK && i < job->info.module_count; i++) {
        kbit_module_info module = {.struct_size = sizeof module};
        status = kbit_checkpoint_get_module(job->model, i, &module);
        if (status == KBIT_OK)
            status = visit(job, &(row){module.name, module.shape, module.rank, module.n * module.k,
                                       module.bytes, &module, NULL,
                                       job->errors ? &job->errors[module.codes_tensor] : NULL});
    }
    return status;
}

static kbit_status each_tensor(inspection *job, row_visitor *visit) {
    kbit_status status = KBIT_OK;
    for (int64_t i = 0; status == KBIT_OK && i < job->info.tensor_count; i++) {
        kbit_tensor_info tensor = {.struct_size = sizeof tensor};
        status = kbit_checkpoint_get_tensor(job->model, i, &tensor);
        const bool compared =
            job->errors && job->info.module_count == 0 && tensor.dtype && tensor.rank == 2;
        if (status == KBIT_OK && tensor.module < 0)
            status =
                visit(job, &(row){tensor.name, tensor.shape, tensor.rank, tensor.count,
                                  tensor.bytes, NULL, &tensor, compared ? &job->errors[i] : NULL});
    }
    return status;
}

static kbit_status each_row(inspection *job, row_visitor *visit) {
    const kbit_status status = each_module(job, visit);
    return status == KBIT_OK ? each_tensor(job, visit) : status;
}

static bool is_packed(const kbit_module_info *module) {
    return module->format > KBIT_FORMAT_INT8;
}

/* Such as "nf4/64 nested", "fp8/128x128" or "int4/row asym". */
static void spell_format(const kbit_module_info *module, char *text) {
    char block[FORMAT_TEXT_BYTES / 2] = "";
    const bool spans_row = is_packed(module) && module->block_size == module->k;
    if (spans_row && (module->block_rows == 1 || module->block_rows == module->n))
        snprintf(block, sizeof block, "/%s", module->block_rows == 1 ? "row" : "tensor");
    else if (module->block_rows > 1)
        snprintf(block, sizeof block, "/%lldx%lld", (long long)module->block_rows,
                 (long long)module->block_size);
    else if (module->block_size)
        snprintf(block, sizeof block, "/%lld", (long long)module->block_size);
    snprintf(text, FORMAT_TEXT_BYTES, "%s%s%s%s%s", kbit_format_name(module->format), block,
             module->nested ? " nested" : "", module->zero_points ? " asym" : "",
             module->act_order ? " act-order" : "");
}

static void note_format(inspection *job, const kbit_module_info *module) {
    const char *name = kbit_format_name(module->format);
    job->format = !job->format || strcmp(job->format, name) == 0 ? name : "mixed";
    char text[FORMAT_TEXT_BYTES];
    spell_format(module, text);
    job->format_width = cli_widen_column(job->format_width, text);
}

static kbit_status add_to_totals(inspection *job, const row *entry) {
    if (entry->module)
        note_format(job, entry->module);
    /* The shape of an unknown type is not checked against the file's size. */
    if (__builtin_add_overflow(job->parameters, entry->weights, &job->parameters))
        return kbit_set_error(KBIT_ERROR_FORMAT, "the sizes overflow at tensor '%s'", entry->name);
    job->quantized_parameters += entry->module ? entry->weights : 0;
    job->quantized_bytes += entry->module ? entry->bytes : 0;
    if (cli_is_expert(entry->name, entry->rank)) {
        job->expert_parameters += entry->weights;
        job->expert_bytes += entry->bytes;
    }
    job->bytes_done += entry->bytes;
    job->name_width = cli_widen_column(job->name_width, entry->name);
    kbit_comparison *sums = entry->error;
    if (!sums)
        return KBIT_OK;
    cli_progress_update(&job->progress, job->bytes_done, job->info.bytes, entry->name);
    sums->struct_size = sizeof *sums;
    const kbit_status status =
        kbit_checkpoint_compare(job->model, sums - job->errors, job->original, job->device, sums);
    job->total.error_squares += sums->error_squares;
    job->total.original_squares += sums->original_squares;
    if (isnan(sums->max_error) || sums->max_error > job->total.max_error)
        job->total.max_error = sums->max_error;
    return status;
}

static kbit_status out_of_memory(void) {
    return kbit_set_error(KBIT_ERROR_MEMORY, "out of memory");
}

static kbit_status survey(inspection *job) {
    kbit_status status = kbit_checkpoint_get_info(job->model, &job->info);
    if (status != KBIT_OK)
        return status;
    if (job->original && !(job->errors = calloc(job->info.tensor_count + 1, sizeof *job->errors)))
        return out_of_memory();
    job->name_width = cli_widen_column(0, "name");
    job->format_width = FORMAT_WIDTH;
    job->progress = cli_progress_start("comparing", NULL);
    status = each_row(job, add_to_totals);
    cli_progress_erase();
    return status;
}

static double bits_per_weight(uint64_t bytes, int64_t weights) {
    return weights ? BITS_PER_BYTE * (double)bytes / (double)weights : NAN;
}

static double relative_error(const kbit_comparison *sums) {
    return sums->error_squares == 0 ? 0 : sqrt(sums->error_squares / sums->original_squares);
}

/* Prints an object, with the error if there is one, and releases it. A write that fails is
 * reported when the command ends. */
static kbit_status print_object(json_t *object, const kbit_comparison *error, size_t flags) {
    const bool complete =
        object &&
        (!error ||
         (json_object_set_new(object, "relative_error", cli_json_number(relative_error(error))) ==
              0 &&
          json_object_set_new(object, "max_error", cli_json_number(error->max_error)) == 0));
    const bool printed = complete && (json_dumpf(object, stdout, flags) == 0 || ferror(stdout));
    json_decref(object);
    return printed ? KBIT_OK : out_of_memory();
}

static json_t *with_packed_keys(json_t *object, const kbit_module_info *module) {
    if (!is_packed(module))
        return object;
    // clang-format off
    json_t *keys = json_pack("{s:I, s:s, s:b, s:b}",
        "block_rows", (json_int_t)module->block_rows,
        "scale_type", module->scale_type,
        "zero_points", module->zero_points,
        "act_order", module->act_order);
    // clang-format on
    if (json_object_update_new(object, keys) == 0)
        return object;
    json_decref(object);
    return NULL;
}

static json_t *row_as_json(const row *entry) {
    const kbit_module_info *module = entry->module;
    json_t *name = cli_json_text(entry->name);
    json_t *shape = cli_json_shape(entry->shape, entry->rank);
    json_t *bits = cli_json_number(bits_per_weight(entry->bytes, entry->weights));
    // clang-format off
    if (module)
        return with_packed_keys(json_pack("{s:o, s:s, s:s, s:o, s:o, s:b, s:I, s:o}",
            "name", name,
            "format", kbit_format_name(module->format),
            "dtype", kbit_dtype_name(module->dtype),
            "shape", shape,
            "block_size", module->block_size ? json_integer(module->block_size) : json_null(),
            "nested", module->nested,
            "bytes", (json_int_t)entry->bytes,
            "bits_per_weight", bits), module);
    return json_pack("{s:o, s:o, s:o, s:o, s:I, s:o}",
        "name", name,
        "type", cli_json_text(entry->tensor->type),
        "shape", shape,
        "file", cli_json_text(entry->tensor->file),
        "bytes", (json_int_t)entry->bytes,
        "bits_per_weight", bits);
    // clang-format on
}

static kbit_status print_json_row(inspection *job, const row *entry) {
    fputs(job->rows_printed++ ? ",\n    " : "\n    ", stdout);
    return print_object(row_as_json(entry), entry->error, JSON_STYLE);
}

static json_t *text_or_null(const char *text) {
    return text && *text ? cli_json_text(text) : json_null();
}

static kbit_status print_json(inspection *job) {
    // clang-format off
    json_t *totals = json_pack("{s:o, s:o, s:o, s:o, s:o, s:I, s:I, s:I, s:o, s:I, s:I, s:o, s:I, s:I}",
        "model_type", cli_json_text(job->info.model_type),
        "architecture", cli_json_text(job->info.architecture),
        "quant_method", text_or_null(job->info.quant_method),
        "format", text_or_null(job->format),
        "refusal", text_or_null(job->info.refusal),
        "shard_count", (json_int_t)job->info.shard_count,
        "parameters", (json_int_t)job->parameters,
        "bytes", (json_int_t)job->info.bytes,
        "bits_per_weight", cli_json_number(bits_per_weight(job->info.bytes, job->parameters)),
        "quantized_parameters", (json_int_t)job->quantized_parameters,
        "quantized_bytes", (json_int_t)job->quantized_bytes,
        "quantized_bits_per_weight",
        cli_json_number(bits_per_weight(job->quantized_bytes, job->quantized_parameters)),
        "expert_parameters", (json_int_t)job->expert_parameters,
        "expert_bytes", (json_int_t)job->expert_bytes);
    // clang-format on
    fputs("{\n  ", stdout);
    kbit_status status =
        print_object(totals, job->original ? &job->total : NULL, JSON_STYLE | JSON_EMBED);
    if (status != KBIT_OK)
        return status;
    fputs(",\n  \"modules\": [", stdout);
    if ((status = each_module(job, print_json_row)) != KBIT_OK)
        return status;
    fputs("\n  ],\n  \"tensors\": [", stdout);
    job->rows_printed = 0;
    if ((status = each_tensor(job, print_json_row)) == KBIT_OK)
        puts("\n  ]\n}");
    return status;
}

static void print_line(const inspection *job, const table_line *line) {
    char bits[FORMAT_TEXT_BYTES] = "-";
    char error[FORMAT_TEXT_BYTES] = "";
    char count[FORMAT_TEXT_BYTES] = "";
    if (line->weights)
        snprintf(bits, sizeof bits, "%.2f", bits_per_weight(line->bytes, line->weights));
    if (line->is_compared)
        snprintf(error, sizeof error, "  %6.2f%%", 100 * relative_error(&line->error));
    const char *number = line->rows > 1 ? cli_expert_number(line->name) : NULL;
    if (number)
        snprintf(count, sizeof count, "  (%lld experts)", (long long)line->rows);
    const int start = number ? (int)(number - line->name) : 0;
    const int width = job->name_width - start - (number != NULL);
    cli_line(stdout, "%.*s%s%-*s  %-*s %-16s %9s  %6s%s%s", start, line->name, number ? "*" : "",
             width > 0 ? width : 0, number ? strchr(number, '.') : line->name, job->format_width,
             line->format, line->shape.text, cli_size((double)line->bytes).text, bits, error,
             count);
}

static void print_lines(inspection *job) {
    for (int i = 0; i < job->line_count; i++)
        print_line(job, &job->lines[i]);
    job->line_count = 0;
}

static bool are_experts_of_one_layer(const char *a, const char *b) {
    const char *number = cli_expert_number(a);
    return number && cli_expert_number(b) && strncmp(a, b, number - a) == 0;
}

static bool are_alike(const table_line *a, const table_line *b) {
    return strcmp(strchr(cli_expert_number(a->name), '.'),
                  strchr(cli_expert_number(b->name), '.')) == 0 &&
           strcmp(a->format, b->format) == 0 && strcmp(a->shape.text, b->shape.text) == 0;
}

static kbit_status add_table_row(inspection *job, const row *entry) {
    const kbit_module_info *module = entry->module;
    table_line fresh = {.name = entry->name,
                        .shape = cli_shape(entry->shape, entry->rank),
                        .is_compared = entry->error != NULL};
    if (module)
        spell_format(module, fresh.format);
    else
        snprintf(fresh.format, sizeof fresh.format, "%s", entry->tensor->type);
    if (job->line_count == MATRICES_PER_EXPERT ||
        (job->line_count && !are_experts_of_one_layer(job->lines->name, entry->name)))
        print_lines(job);
    table_line *line = job->lines;
    while (line < job->lines + job->line_count && !are_alike(line, &fresh))
        line++;
    if (line == job->lines + job->line_count)
        job->lines[job->line_count++] = fresh;
    line->rows++;
    line->weights += entry->weights;
    line->bytes += entry->bytes;
    if (entry->error) {
        line->error.error_squares += entry->error->error_squares;
        line->error.original_squares += entry->error->original_squares;
    }
    return KBIT_OK;
}

static kbit_status print_table(inspection *job) {
    printf("%-*s  %-*s %-16s %9s  %6s%s\n", job->name_width, "name", job->format_width, "format",
           "shape", "size", "bits", job->original ? "    error" : "");
    const kbit_status status = each_row(job, add_table_row);
    print_lines(job);
    putchar('\n');
    if (*job->info.model_type)
        cli_line(stdout, "model:      %s %s", job->info.model_type, job->info.architecture);
    if (job->format && strcmp(job->format, job->info.quant_method) != 0)
        cli_line(stdout, "format:     %s, %s", job->info.quant_method, job->format);
    else if (*job->info.quant_method)
        cli_line(stdout, "format:     %s", job->info.quant_method);
    if (*job->info.refusal)
        cli_line(stdout, "not read:   %s", job->info.refusal);
    printf("size:       %s in %lld file%s, %lld parameters", cli_size((double)job->info.bytes).text,
           (long long)job->info.shard_count, job->info.shard_count == 1 ? "" : "s",
           (long long)job->parameters);
    if (job->parameters)
        printf(", %.2f bits each", bits_per_weight(job->info.bytes, job->parameters));
    putchar('\n');
    if (job->quantized_parameters)
        printf("quantized:  %lld modules, %s, %.2f bits per weight\n",
               (long long)job->info.module_count, cli_size((double)job->quantized_bytes).text,
               bits_per_weight(job->quantized_bytes, job->quantized_parameters));
    if (job->expert_parameters)
        printf("experts:    %s, %.0f%% of the parameters, %.2f bits per weight\n",
               cli_size((double)job->expert_bytes).text,
               100 * (double)job->expert_parameters / (double)job->parameters,
               bits_per_weight(job->expert_bytes, job->expert_parameters));
    if (job->original)
        printf("error:      %.2f%% of the weights' norm, at most %.3g in one weight\n",
               100 * relative_error(&job->total), job->total.max_error);
    return status;
}

static int inspect(inspection *job, const cli_arguments *arguments, const char *against) {
    if (cli_open_model(arguments->operands[0], &job->model) != KBIT_OK ||
        (against && cli_open_model(against, &job->original) != KBIT_OK))
        return cli_fail_from_library();
    job->device = against ? cli_open_device(arguments) : NULL;
    if (against && !job->device)
        return EXIT_FAILURE;
    if (survey(job) != KBIT_OK || (arguments->json ? print_json(job) : print_table(job)) != KBIT_OK)
        return cli_fail_from_library();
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
    free(job.errors);
    cli_close_device(job.device);
    kbit_checkpoint_close(job.original);
    kbit_checkpoint_close(job.model);
    return status;
}
