#include "cli/bench/bench.h"
#include "cli/commands.h"
#include "cli/support/device.h"
#include "cli/support/hub.h"
#include "cli/support/output.h"

enum { MOST_ROWS = 65536 };

static kbit_status open_model(const char *path, kbit_checkpoint **checkpoint) {
    kbit_checkpoint_info info = {.struct_size = sizeof info};
    TRY(cli_open_model(path, checkpoint));
    TRY(kbit_checkpoint_get_info(*checkpoint, &info));
    if (*info.refusal)
        return kbit_set_error(KBIT_ERROR_UNSUPPORTED, "%s", info.refusal);
    if (info.module_count == 0)
        return kbit_set_error(KBIT_ERROR_FORMAT,
                              "%s has no quantized layer; make some with 'kbit quantize'", path);
    return KBIT_OK;
}

static json_t *summary_json(const bench *b, bool ok) {
    return json_pack("{sb so so ss so sb sO}", "ok", ok, "device", cli_json_text(b->info.id),
                     "name", cli_json_text(b->info.name), "dtype", kbit_dtype_name(b->dtype),
                     "copy_bytes_per_second", cli_json_number(b->copy_rate), "graphs",
                     b->used_graphs, "results", b->results);
}

static int run_bench(kbit_device *device, kbit_checkpoint *model, kbit_dtype dtype, int64_t rows,
                     bool json) {
    bench b;
    json_t *document = json_object();
    int64_t wrong_layers = 0;
    int exit_status = EXIT_SUCCESS;
    kbit_status status = bench_open(&b, device, dtype);
    b.results = json ? json_array() : NULL;
    if (!status)
        status = model ? bench_model(&b, model, rows, document, &wrong_layers) : bench_ops(&b);
    if (status) {
        exit_status = cli_fail_from_library();
    } else if (json) {
        json_t *summary = summary_json(&b, wrong_layers == 0);
        json_object_update(summary, document);
        exit_status = cli_print_json(summary);
    }
    json_decref(document);
    json_decref(b.results);
    bench_close(&b);
    return wrong_layers ? EXIT_FAILURE : exit_status;
}

int command_bench(int argc, char **argv) {
    static const char *const dtype_names[] = {"bf16", "f16", "f32", NULL};
    static const kbit_dtype dtypes[] = {KBIT_BF16, KBIT_F16, KBIT_F32};
    int dtype = 0;
    int64_t rows = 0;
    const cli_option options[] = {{"dtype", "TYPE", "of the activations (default bf16)",
                                   .choice = &dtype, .choices = dtype_names},
                                  {"rows", "M", "rows of input for each layer of MODEL (default 1)",
                                   .integer = &rows, .least = 1, .most = MOST_ROWS},
                                  {0}};
    const cli_syntax syntax = {
        .operands = "[MODEL]",
        .most_operands = 1,
        .description = "Times the main ops, or verifies and times every quantized layer of MODEL.",
        .options = options};
    const cli_arguments arguments = cli_parse(&syntax, argc, argv);
    if (rows && !arguments.operand_count)
        return cli_usage_error(&arguments, "--rows needs a MODEL");

    kbit_checkpoint *model = NULL;
    int status = EXIT_FAILURE;
    if (arguments.operand_count && open_model(arguments.operands[0], &model)) {
        cli_fail_from_library();
    } else {
        kbit_device *device = cli_open_device(&arguments);
        if (device)
            status = run_bench(device, model, dtypes[dtype], rows ? rows : 1, arguments.json);
        cli_close_device(device);
    }
    kbit_checkpoint_close(model);
    return status;
}
