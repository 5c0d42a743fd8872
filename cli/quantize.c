#include "cli/commands.h"
#include "cli/quantize/report.h"

enum { DEFAULT_BLOCK_SIZE = 64 };

static const char *const type_names[] = {"nf4", "fp4", "int8", NULL};
static const kbit_format type_formats[] = {KBIT_FORMAT_NF4, KBIT_FORMAT_FP4, KBIT_FORMAT_INT8};

/* Entry i is KBIT_BLOCK4_MIN << i. */
static const char *const block_sizes[] = {"32",   "64",   "128",  "256", "512",
                                          "1024", "2048", "4096", NULL};

static kbit_status run(const cli_conversion *conversion, const kbit_quantize_options *options) {
    if (!conversion->is_pipeline)
        return kbit_checkpoint_quantize(conversion->sources->model, conversion->device,
                                        &conversion->destination, options);
    const kbit_checkpoint *parts[MAX_SOURCES];
    for (int i = 0; i < conversion->source_count; i++)
        parts[i] = conversion->sources[i].model;
    return kbit_pipeline_quantize(conversion->source_path, parts, conversion->source_count,
                                  conversion->device, &conversion->destination, options);
}

static int quantize(const cli_conversion *conversion, kbit_quantize_options options, bool json) {
    choice_record record;
    int status;
    if (!choice_record_start(&record, conversion, &options))
        status = cli_fail("out of memory");
    else if (run(conversion, &options) != KBIT_OK)
        status = cli_fail_from_library();
    else
        status = print_quantize_report(&record, &options, json);
    choice_record_free(&record);
    return status;
}

int command_quantize(int argc, char **argv) {
    int type = 0;
    int block_size = -1;
    bool plain = false;
    bool force = false;
    bool experts = false;
    bool head = false;
    cli_list skip = {0};
    cli_list include = {0};
    cli_list parts = {0};
    const cli_option options[] = {
        {"type", "TYPE", "nf4 (the default), fp4 or int8", .choice = &type, .choices = type_names},
        {"block-size", "N", "weights for each scale: a power of two from 32 to 4096 (default 64)",
         .choice = &block_size, .choices = block_sizes},
        {"no-nested", NULL, "store the scales as f32, not in 8 bits", .flag = &plain},
        {"skip", "MODULE", "leave it dense, as in model.layers.1 or down_proj; may be repeated",
         .list = &skip},
        {"include", "MODULE", "quantize it though kbit has doubts; may be repeated",
         .list = &include},
        {"experts", NULL, "quantize a mixture's experts too, for loading with kbit",
         .flag = &experts},
        {"head", NULL, "quantize the output head too", .flag = &head},
        {"part", "NAME", "quantize this part of a diffusers pipeline; may be repeated",
         .list = &parts},
        {"force", NULL, "replace the model at DST, once the new one is complete", .flag = &force},
        {0},
    };
    const cli_syntax syntax = {
        "SRC DST", 2, 2,
        "Quantizes the linear layers of SRC, a model folder, a diffusers pipeline or one\n"
        ".safetensors file, as transformers or diffusers does with bitsandbytes. DST appears "
        "whole\n"
        "or not at all.",
        options};
    const cli_arguments arguments = cli_parse(&syntax, argc, argv);
    kbit_quantize_options settings = {.struct_size = sizeof settings,
                                      .format = type_formats[type],
                                      .flags = (plain ? KBIT_QUANTIZE_PLAIN_SCALES : 0) |
                                               (experts ? KBIT_QUANTIZE_EXPERTS : 0) |
                                               (head ? KBIT_QUANTIZE_HEAD : 0),
                                      .skip = skip.items,
                                      .skip_count = skip.count,
                                      .include = include.items,
                                      .include_count = include.count};
    const bool int8 = settings.format == KBIT_FORMAT_INT8;
    if (!int8)
        settings.block_size = block_size < 0 ? DEFAULT_BLOCK_SIZE : KBIT_BLOCK4_MIN << block_size;
    cli_conversion conversion = {0};
    int status;
    if (int8 && block_size >= 0)
        status =
            cli_usage_error(&arguments, "--block-size is for nf4 and fp4; int8 scales each row");
    else if (int8 && experts)
        status = cli_usage_error(&arguments, "--experts is for nf4 and fp4");
    else
        status = cli_conversion_open(&conversion, &arguments,
                                     &(cli_request){"quantizing", force, true, &parts});
    if (status == EXIT_SUCCESS)
        status = quantize(&conversion, settings, arguments.json);
    cli_conversion_close(&conversion);
    free(skip.items);
    free(include.items);
    free(parts.items);
    return status;
}
