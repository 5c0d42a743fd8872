#include "cli/quantize/report.h"

#include <string.h>

enum { DOUBTFUL_NAMED = 5 };

static bool quantizes(kbit_choice choice) {
    return choice == KBIT_CHOICE_LINEAR || choice == KBIT_CHOICE_CONV1D ||
           choice == KBIT_CHOICE_EXPERT_LINEAR;
}

/* A tensor's `file` points into its own checkpoint, which tells the parts of a pipeline apart. */
static const char *part_of(const cli_conversion *conversion, const kbit_tensor_info *tensor) {
    for (int i = 0; conversion->is_pipeline && i < conversion->source_count; i++) {
        const cli_source *source = &conversion->sources[i];
        for (int64_t j = 0; j < source->info.tensor_count; j++) {
            kbit_tensor_info own = {.struct_size = sizeof own};
            if (kbit_checkpoint_get_tensor(source->model, j, &own) == KBIT_OK &&
                own.file == tensor->file)
                return source->part;
        }
    }
    return "";
}

static void record_choice(void *user, const kbit_tensor_info *tensor, kbit_choice choice) {
    choice_record *record = user;
    const int slot = (int)choice <= LAST_CHOICE ? (int)choice : KBIT_CHOICE_OTHER;
    record->counts[slot]++;
    record->bytes[slot] += tensor->bytes;
    const char *part = part_of(record->conversion, tensor);
    const size_t shape_bytes = tensor->rank * sizeof *tensor->shape;
    const size_t name_bytes = strlen(part) + strlen(tensor->name) + 2;
    int64_t *shape = malloc(shape_bytes + name_bytes);
    record->failed |= !shape;
    if (!shape)
        return;
    char *name = (char *)memcpy(shape, tensor->shape, shape_bytes) + shape_bytes;
    snprintf(name, name_bytes, "%s%s%s", part, *part ? "/" : "", tensor->name);
    record->name_width = cli_widen_column(record->name_width, name);
    record->list[record->count++] =
        (tensor_choice){name, shape, tensor->bytes, tensor->rank, choice};
}

bool choice_record_start(choice_record *record, const cli_conversion *conversion,
                         kbit_quantize_options *options) {
    size_t tensors = 1; /* for a head that is untied */
    for (int i = 0; i < conversion->source_count; i++)
        tensors += conversion->sources[i].info.tensor_count;
    *record =
        (choice_record){.conversion = conversion, .list = calloc(tensors, sizeof(tensor_choice))};
    options->choice = record_choice;
    options->user = record;
    return record->list != NULL;
}

void choice_record_free(choice_record *record) {
    for (size_t i = 0; i < record->count; i++)
        free(record->list[i].shape);
    free(record->list);
}

static void print_choices(const choice_record *record) {
    for (size_t i = 0; i < record->count; i++) {
        const tensor_choice *tensor = &record->list[i];
        const kbit_choice choice = tensor->choice;
        cli_line(stdout, "%-*s  %-16s %9s  %s (%s)", record->name_width, tensor->name,
                 cli_shape(tensor->shape, tensor->rank).text, cli_size((double)tensor->bytes).text,
                 quantizes(choice) ? "quantized" : "left alone", kbit_choice_name(choice));
    }
}

/* The members of `report`, then the choices, one on each line. */
static bool print_json(const json_t *report, const choice_record *record) {
    putchar('{');
    bool written = json_dumpf(report, stdout, JSON_EMBED | JSON_ENSURE_ASCII) == 0;
    fputs(", \"choices\": [", stdout);
    for (size_t i = 0; written && i < record->count; i++) {
        const tensor_choice *entry = &record->list[i];
        // clang-format off
        json_t *row = json_pack("{s:o, s:o, s:I, s:b, s:s}",
            "tensor", cli_json_text(entry->name),
            "shape", cli_json_shape(entry->shape, entry->rank),
            "bytes", (json_int_t)entry->bytes,
            "quantized", quantizes(entry->choice),
            "reason", kbit_choice_name(entry->choice));
        // clang-format on
        fputs(i ? ",\n  " : "\n  ", stdout);
        written = row && json_dumpf(row, stdout, JSON_ENSURE_ASCII) == 0;
        json_decref(row);
    }
    puts("\n]}");
    return written;
}

static const char *quote_for(const char *path) {
    return strpbrk(path, " &()';") ? "\"" : "";
}

static void point_to_comparison(const cli_conversion *conversion) {
    if (conversion->is_pipeline)
        return;
    const char *from = conversion->source_name;
    const char *to = conversion->destination.path;
    const char *name = conversion->sources->info.architecture;
    const bool may_be_causal = *conversion->sources->info.model_type &&
                               (!*name || strstr(name, "CausalLM") || strstr(name, "LMHead") ||
                                strstr(name, "Generation"));
    if (may_be_causal)
        cli_line(stdout, "to see what it cost: python -m kbit compare %s%s%s %s%s%s",
                 quote_for(from), from, quote_for(from), quote_for(to), to, quote_for(to));
    else
        cli_line(stdout, "to see what it cost: kbit inspect %s%s%s --against %s%s%s", quote_for(to),
                 to, quote_for(to), quote_for(from), from, quote_for(from));
}

static void print_summary(const choice_record *record, const kbit_quantize_options *options,
                          const json_t *report) {
    printf("quantized %.0f modules to %s", cli_number_at(report, "module_count"),
           kbit_format_name(options->format));
    if (options->block_size)
        printf(", block %lld, %s scales", (long long)options->block_size,
               options->flags & KBIT_QUANTIZE_PLAIN_SCALES ? "plain" : "nested");
    putchar('\n');
    for (int choice = KBIT_CHOICE_LINEAR; choice <= LAST_CHOICE; choice++)
        if (record->counts[choice] && !quantizes(choice))
            printf("left alone (%s): %lld tensor%s, %s\n", kbit_choice_name(choice),
                   (long long)record->counts[choice], record->counts[choice] == 1 ? "" : "s",
                   cli_size((double)record->bytes[choice]).text);
    cli_conversion_print(report);
}

static void warn_of_source(const cli_source *source, const kbit_quantize_options *options) {
    static const char advice[] = "so the modules were chosen by their names and shapes. Check the "
                                 "list of choices, and correct it with --skip or --include";
    const kbit_checkpoint_info *info = &source->info;
    if (!info->known_architecture && (*info->model_type || source->part))
        cli_warn("the architecture %s'%s' is unknown, %s", *info->model_type ? "" : "of ",
                 *info->model_type ? info->model_type : source->part, advice);
    else if (!info->known_architecture)
        cli_warn("the architecture is unknown without a model_type in config.json, %s", advice);
    if (*info->quant_method)
        cli_warn("%s was quantized already (%s), so the result is quantized twice and has the "
                 "errors of that and of %s. The original model would give a better one",
                 source->path, info->quant_method, kbit_format_name(options->format));
}

static void warn_of_doubts(const choice_record *record) {
    const int64_t count = record->counts[KBIT_CHOICE_DOUBTFUL];
    if (count)
        cli_warn("%s were left dense, since they may be no linear layers; --include quantizes "
                 "those that are:",
                 cli_size((double)record->bytes[KBIT_CHOICE_DOUBTFUL]).text);
    int named = 0;
    for (size_t i = 0; i < record->count && named < DOUBTFUL_NAMED; i++)
        if (record->list[i].choice == KBIT_CHOICE_DOUBTFUL) {
            cli_line(stderr, "  %s", record->list[i].name);
            named++;
        }
    if (count > named)
        cli_line(stderr, "  and %lld more", (long long)(count - named));
}

static void warn_of_experts(const choice_record *record, const kbit_quantize_options *options) {
    const bool wanted = options->flags & KBIT_QUANTIZE_EXPERTS;
    if (record->counts[KBIT_CHOICE_EXPERTS])
        cli_warn("%s of expert weights were left alone: %s",
                 cli_size((double)record->bytes[KBIT_CHOICE_EXPERTS]).text,
                 wanted ? "transformers cannot load this model's in 4 bits, or the block size does "
                          "not divide their matrices"
                        : "transformers loads them only dense. --experts quantizes them, for "
                          "loading with kbit");
    if (record->counts[KBIT_CHOICE_EXPERT_LINEAR])
        cli_warn("4-bit experts load only after kbit.transformers.enable(), or with "
                 "KBIT_TRANSFORMERS=1");
    else if (wanted && !record->counts[KBIT_CHOICE_EXPERTS])
        cli_warn("--experts changed nothing: no experts needed it");
}

/* The first method that a source was quantized with, or null. */
static json_t *source_method(const cli_conversion *conversion) {
    for (int i = 0; i < conversion->source_count; i++)
        if (*conversion->sources[i].info.quant_method)
            return cli_json_text(conversion->sources[i].info.quant_method);
    return json_null();
}

static json_t *part_names(const cli_conversion *conversion) {
    json_t *names = json_array();
    for (int i = 0; names && conversion->is_pipeline && i < conversion->source_count; i++)
        if (json_array_append_new(names, cli_json_text(conversion->sources[i].part)) != 0) {
            json_decref(names);
            names = NULL;
        }
    return names;
}

static bool print_details(json_t *report, const choice_record *record,
                          const kbit_quantize_options *options, bool known) {
    const bool is_4bit = options->block_size != 0;
    // clang-format off
    json_t *details = json_pack("{s:s, s:o, s:b, s:b, s:o, s:o}",
        "format", kbit_format_name(options->format),
        "block_size", is_4bit ? json_integer(options->block_size) : json_null(),
        "nested", is_4bit && !(options->flags & KBIT_QUANTIZE_PLAIN_SCALES),
        "known_architecture", known,
        "source_quant_method", source_method(record->conversion),
        "parts", part_names(record->conversion));
    // clang-format on
    return json_object_update_new(report, details) == 0 && print_json(report, record);
}

int print_quantize_report(const choice_record *record, const kbit_quantize_options *options,
                          bool json) {
    const cli_conversion *conversion = record->conversion;
    if (record->failed)
        return cli_conversion_fail_report(conversion, NULL);
    json_t *report = cli_conversion_report(conversion);
    if (!report)
        return EXIT_FAILURE;
    bool known = true;
    for (int i = 0; i < conversion->source_count; i++) {
        known = known && conversion->sources[i].info.known_architecture;
        warn_of_source(&conversion->sources[i], options);
    }
    if (cli_number_at(report, "module_count") == 0)
        cli_warn("nothing was quantized: the loader replaces only plain linear layers, and this "
                 "model has none");
    warn_of_doubts(record);
    warn_of_experts(record, options);
    bool written = true;
    if (json) {
        written = print_details(report, record, options, known);
    } else {
        if (!known)
            print_choices(record);
        for (int i = 0; conversion->is_pipeline && i < conversion->source_count; i++)
            cli_line(stdout, "quantized the part %s", conversion->sources[i].part);
        print_summary(record, options, report);
        point_to_comparison(conversion);
    }
    json_decref(report);
    return written ? EXIT_SUCCESS : cli_conversion_fail_report(conversion, NULL);
}
