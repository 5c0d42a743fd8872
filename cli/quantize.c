#include "cli/commands.h"
#include "cli/support/conversion.h"

enum { DEFAULT_BLOCK_SIZE = 64, LAST_CHOICE = KBIT_CHOICE_OTHER };

static const char *const type_names[] = {"nf4", "fp4", "int8", NULL};
static const kbit_format type_formats[] = {KBIT_FORMAT_NF4, KBIT_FORMAT_FP4, KBIT_FORMAT_INT8};

/* Entry i is KBIT_BLOCK4_MIN << i. */
static const char *const block_sizes[] = {"32",   "64",   "128",  "256", "512",
                                          "1024", "2048", "4096", NULL};

typedef struct {
    kbit_tensor_info tensor;
    kbit_choice choice;
} tensor_choice;

/* Not JSON values, which would take a kilobyte for each of very many tensors. */
typedef struct {
    tensor_choice *list;
    size_t count;
    int name_width;
    int64_t counts[LAST_CHOICE + 1];
    uint64_t bytes[LAST_CHOICE + 1];
} choice_record;

static bool quantizes(kbit_choice choice) {
    return choice == KBIT_CHOICE_LINEAR || choice == KBIT_CHOICE_CONV1D;
}

static void record_choice(void *user, const kbit_tensor_info *tensor, kbit_choice choice) {
    choice_record *record = user;
    const int slot = (int)choice < LAST_CHOICE ? (int)choice : LAST_CHOICE;
    record->counts[slot]++;
    record->bytes[slot] += tensor->bytes;
    record->name_width = cli_widen_column(record->name_width, tensor->name);
    record->list[record->count++] = (tensor_choice){*tensor, choice};
}

static void print_choices(const choice_record *record) {
    for (size_t i = 0; i < record->count; i++) {
        const kbit_tensor_info *tensor = &record->list[i].tensor;
        const kbit_choice choice = record->list[i].choice;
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
            "tensor", cli_json_text(entry->tensor.name),
            "shape", cli_json_shape(entry->tensor.shape, entry->tensor.rank),
            "bytes", (json_int_t)entry->tensor.bytes,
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

static void warn_of_choices(const kbit_checkpoint_info *source, const choice_record *record) {
    static const char advice[] = "so the modules were chosen by their names and shapes. Check the "
                                 "list of choices, and correct it with --skip";
    if (!source->known_architecture && *source->model_type)
        cli_warn("the architecture '%s' is unknown, %s", source->model_type, advice);
    else if (!source->known_architecture)
        cli_warn("the architecture is unknown without a model_type in config.json, %s", advice);
    if (record->counts[KBIT_CHOICE_EXPERTS])
        cli_warn("%s of expert weights were left alone: transformers loads them only dense",
                 cli_size((double)record->bytes[KBIT_CHOICE_EXPERTS]).text);
}

static int print_report(const cli_conversion *conversion, const kbit_quantize_options *options,
                        bool json) {
    const choice_record *record = options->user;
    json_t *report = cli_conversion_report(conversion);
    if (!report)
        return EXIT_FAILURE;
    warn_of_choices(&conversion->source_info, record);
    if (!json) {
        if (!conversion->source_info.known_architecture)
            print_choices(record);
        print_summary(record, options, report);
        json_decref(report);
        return EXIT_SUCCESS;
    }
    const bool is_4bit = options->block_size != 0;
    // clang-format off
    json_t *details = json_pack("{s:s, s:o, s:b, s:b}",
        "format", kbit_format_name(options->format),
        "block_size", is_4bit ? json_integer(options->block_size) : json_null(),
        "nested", is_4bit && !(options->flags & KBIT_QUANTIZE_PLAIN_SCALES),
        "known_architecture", conversion->source_info.known_architecture);
    // clang-format on
    const bool written = json_object_update_new(report, details) == 0 && print_json(report, record);
    json_decref(report);
    return written ? EXIT_SUCCESS : cli_conversion_fail_report(conversion, NULL);
}

static int quantize(const cli_conversion *conversion, kbit_quantize_options options, bool json) {
    choice_record record = {
        .list = calloc(conversion->source_info.tensor_count + 1, sizeof(tensor_choice))};
    if (!record.list)
        return cli_fail("out of memory");
    options.choice = record_choice;
    options.user = &record;
    const int status = kbit_checkpoint_quantize(conversion->source, conversion->device,
                                                &conversion->destination, &options) == KBIT_OK
                           ? print_report(conversion, &options, json)
                           : cli_fail_from_library();
    free(record.list);
    return status;
}

int command_quantize(int argc, char **argv) {
    int type = 0;
    int block_size = -1;
    bool plain = false;
    bool force = false;
    cli_list skip = {0};
    const cli_option options[] = {
        {"type", "TYPE", "nf4 (the default), fp4 or int8", .choice = &type, .choices = type_names},
        {"block-size", "N", "weights for each scale: a power of two from 32 to 4096 (default 64)",
         .choice = &block_size, .choices = block_sizes},
        {"no-nested", NULL, "store the scales as f32, not in 8 bits", .flag = &plain},
        {"skip", "MODULE", "leave it dense, as in model.layers.1 or down_proj; may be repeated",
         .list = &skip},
        {"force", NULL, "replace the model at DST, once the new one is complete", .flag = &force},
        {0},
    };
    const cli_syntax syntax = {
        "SRC DST", 2, 2,
        "Quantizes the linear layers of SRC, a model folder or one .safetensors file, as\n"
        "transformers does with bitsandbytes. DST appears whole or not at all.",
        options};
    const cli_arguments arguments = cli_parse(&syntax, argc, argv);
    kbit_quantize_options settings = {.struct_size = sizeof settings,
                                      .format = type_formats[type],
                                      .flags = plain ? KBIT_QUANTIZE_PLAIN_SCALES : 0,
                                      .skip = skip.items,
                                      .skip_count = skip.count};
    if (settings.format != KBIT_FORMAT_INT8) {
        settings.block_size = block_size < 0 ? DEFAULT_BLOCK_SIZE : KBIT_BLOCK4_MIN << block_size;
    } else if (block_size >= 0) {
        free(skip.items);
        return cli_usage_error(&arguments, "--block-size is for nf4 and fp4; int8 scales each row");
    }
    cli_conversion conversion;
    int status = cli_conversion_open(&conversion, &arguments, "quantizing", force);
    if (status == EXIT_SUCCESS)
        status = quantize(&conversion, settings, arguments.json);
    cli_conversion_close(&conversion);
    free(skip.items);
    return status;
}
