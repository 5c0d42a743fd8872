#include "cli/commands.h"
#include "cli/support/conversion.h"

static const char *const dtype_names[] = {"bf16", "f16", "f32", NULL};
static const kbit_dtype dtypes[] = {KBIT_BF16, KBIT_F16, KBIT_F32};

static int dequantize(const cli_conversion *conversion, kbit_dtype dtype, const char *adapter,
                      bool json) {
    int64_t merged = 0;
    const char *folder = adapter;
    cli_model_path room;
    if (cli_locate_model(&folder, &room) ||
        kbit_checkpoint_dequantize(conversion->sources->model, conversion->device,
                                   &conversion->destination,
                                   KBIT_ARGS(kbit_dequantize_options, .dtype = dtype,
                                             .lora_adapter = folder, .merged_count = &merged)))
        return cli_fail_from_library();
    json_t *report = cli_conversion_report(conversion);
    if (!report)
        return EXIT_FAILURE;
    if (json && json_object_set_new(report, "merged_count", json_integer(merged)) == 0)
        return cli_print_json(report) ? cli_conversion_fail_report(conversion, NULL) : EXIT_SUCCESS;
    if (!json) {
        printf("dequantized %lld modules\n", (long long)conversion->sources->info.module_count);
        if (adapter)
            cli_line(stdout, "merged %s into %lld modules", adapter, (long long)merged);
        cli_conversion_print(report);
    }
    json_decref(report);
    return json ? cli_conversion_fail_report(conversion, NULL) : EXIT_SUCCESS;
}

int command_dequantize(int argc, char **argv) {
    int dtype = -1;
    const char *adapter = NULL;
    bool force = false;
    const cli_option options[] = {
        {"dtype", "TYPE", "bf16, f16 or f32 for all weights (default: their original types)",
         .choice = &dtype, .choices = dtype_names},
        {"merge-lora", "ADAPTER", "add that peft LoRA adapter: a folder or a hub name",
         .text = &adapter},
        {"force", NULL, "replace the model at DST, once the new one is complete", .flag = &force},
        {0},
    };
    const cli_syntax syntax = {
        "SRC DST", 2, 2,
        "Writes SRC, a quantized model's folder or hub name or one .safetensors file, with dense\n"
        "weights. DST appears whole or not at all.",
        options};
    const cli_arguments arguments = cli_parse(&syntax, argc, argv);
    cli_conversion conversion;
    int status = cli_conversion_open(&conversion, &arguments,
                                     &(cli_request){"dequantizing", force, adapter != NULL, NULL});
    if (status == EXIT_SUCCESS)
        status = dequantize(&conversion, dtype < 0 ? 0 : dtypes[dtype], adapter, arguments.json);
    cli_conversion_close(&conversion);
    return status;
}
