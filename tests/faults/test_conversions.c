/* The checkpoint library when memory runs out or a file cannot be read or written. Each scenario
 * runs from opening a model to closing it, and replaces an older output. */
#include <ftw.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"
#include "tests/core/workload.h"
#include "tests/faults/sweep.h"
#include "tests/fuzz/model.h"
#include "tests/unit.h"

#define MODULE "transformer.h.0.mlp.c_fc"
#define DESTINATION(name)                                                                          \
    KBIT_ARGS(kbit_destination, .path = in_scratch(name).text, .flags = KBIT_DESTINATION_REPLACE)

enum { SIDE = 32, WALK_DESCRIPTORS = 8 };

static kbit_context *context;
static kbit_device *device;
static uint64_t digest;

typedef struct {
    const char *source;
    kbit_status (*use)(const kbit_checkpoint *model);
} job;

static void write_text(const char *name, const char *text) {
    scratch_write(name, text, strlen(text));
}

static void write_sources(void) {
    static float values[SIDE * SIDE];
    uint64_t seed = 1;
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = (float)test_random(&seed) * 0x1p-32F;
    write_tensors("dense/first", (sample_tensor[]){{MODULE ".weight", "F32", 4, SIDE, SIDE, values},
                                                   {MODULE ".bias", "F32", 4, 1, SIDE, values},
                                                   {0}});
    write_framed("dense/the-second-one",
                 "{\"__metadata__\":{\"\\u00e9\":\"fourteen bytes\"},\"skipped.weight\":"
                 "{\"dtype\":\"F32\",\"shape\":[1,1],\"data_offsets\":[0,4]}}",
                 values, sizeof *values);
    write_text("dense/model.safetensors.index.json",
               "{\"weight_map\":{\"" MODULE ".weight\":\"first\",\"skipped.weight\":"
               "\"the-second-one\"}}");
    write_text("dense/config.json", "{\"model_type\":\"gpt2\",\"torch_dtype\":\"float32\","
                                    "\"layer_norm_epsilon\":0.0000099999999747}");
    write_text("dense/tokenizer/vocab.txt", "a\nb\n");
    write_tensors("adapter/adapter_model.safetensors",
                  (sample_tensor[]){{MODULE ".lora_A.weight", "F32", 4, 2, SIDE, values},
                                    {MODULE ".lora_B.weight", "F32", 4, SIDE, 2, values},
                                    {0}});
    write_text("adapter/adapter_config.json", "{\"peft_type\":\"LORA\",\"r\":2,\"alpha_pattern\":"
                                              "{\"h.\\\\d+.mlp.c_fc\":3.0000000000000004}}");
}

static void write_packed(void) {
    static const int32_t groups[] = {1, 0, 0, 1, 1, 0, 1, 0};
    write_tensors("gptq/model.safetensors", (sample_tensor[]){{"m.qweight", "I32", 4, 1, 8, groups},
                                                              {"m.qzeros", "I32", 4, 2, 1, groups},
                                                              {"m.scales", "F16", 2, 2, 8, groups},
                                                              {"m.g_idx", "I32", 4, 1, 8, groups},
                                                              {"d.weight", "F32", 4, 1, 8, groups},
                                                              {0}});
    write_text("gptq/config.json", "{\"quantization_config\":{\"quant_method\":\"gptq\","
                                   "\"bits\":4,\"group_size\":4}}");
}

#define PART(name, type, shape, start, end)                                                        \
    "\"a.experts." name "\":{\"dtype\":\"" type "\",\"shape\":[2," shape                           \
    "],\"data_offsets\":[" #start "," #end "]}"

/* Transposed, so that loading makes a second copy of the codes and the scales. */
static void write_stacks(void) {
    static const char *const parts[] = {PART("gate_up_proj", "F8_E4M3", "3,4", 0, 24),
                                        PART("down_proj", "F8_E4M3", "2,3", 24, 36),
                                        PART("gate_up_proj_scale_inv", "F32", "1,1", 36, 44),
                                        PART("down_proj_scale_inv", "F32", "1,1", 44, 52)};
    char header[512], data[52];
    snprintf(header, sizeof header, "{%s,%s,%s,%s}", parts[0], parts[1], parts[2], parts[3]);
    memset(data, 0x3C, sizeof data);
    write_framed("fp8/model.safetensors", header, data, sizeof data);
    write_text("fp8/config.json", "{\"quantization_config\":{\"quant_method\":\"fp8\"}}");
}

static kbit_status quantize_to(const kbit_checkpoint *model, const char *name, kbit_format format) {
    return kbit_checkpoint_quantize(model, device, DESTINATION(name),
                                    KBIT_ARGS(kbit_quantize_options, format,
                                              .skip = (const char *[]){"skipped"},
                                              .skip_count = 1));
}

static kbit_status quantize_folder(const kbit_checkpoint *model) {
    return quantize_to(model, "outputs/folder", KBIT_FORMAT_NF4);
}

static kbit_status quantize_file(const kbit_checkpoint *model) {
    return kbit_checkpoint_quantize(model, device, DESTINATION("outputs/file"),
                                    KBIT_ARGS(kbit_quantize_options, KBIT_FORMAT_INT8));
}

static kbit_status merge_adapter(const kbit_checkpoint *model) {
    return kbit_checkpoint_dequantize(
        model, device, DESTINATION("outputs/folder"),
        KBIT_ARGS(kbit_dequantize_options, KBIT_F16, .lora_adapter = in_scratch("adapter").text));
}

static kbit_status load_and_compare(const kbit_checkpoint *model) {
    const kbit_layer *layer;
    TRY(kbit_layer_load(model, 0, device, KBIT_BF16, &layer));
    kbit_layer_destroy(layer);
    kbit_checkpoint *original;
    TRY(kbit_checkpoint_open(in_scratch("dense").text, &original));
    kbit_comparison sums = {.struct_size = sizeof sums};
    const kbit_status status = kbit_checkpoint_compare(
        model, kbit_checkpoint_find_tensor(model, MODULE ".weight"), original, device, &sums);
    kbit_checkpoint_close(original);
    digest = digest_bytes(0, &sums.error_squares, sizeof sums.error_squares);
    return status;
}

static kbit_status multiply_by(const kbit_checkpoint *model, const char *name, uint64_t *sum) {
    static const uint16_t x[8] = {0x3F80, 0x4000};
    uint16_t y[8] = {0};
    const kbit_layer *layer;
    TRY(kbit_layer_load_named(model, name, device, KBIT_BF16, &layer));
    const kbit_status status = kbit_layer_multiply(
        layer, KBIT_ARGS(kbit_layer_multiply_args, KBIT_BF16, .m = 1, .x = x, .y = y), NULL);
    kbit_layer_destroy(layer);
    *sum = digest_bytes(*sum, y, sizeof y);
    return status;
}

static kbit_status multiply_by_both(const kbit_checkpoint *model) {
    uint64_t sum = 0;
    TRY(multiply_by(model, "m", &sum));
    TRY(multiply_by(model, "d", &sum));
    digest = sum;
    return KBIT_OK;
}

static kbit_status multiply_by_stack(const kbit_checkpoint *model) {
    uint64_t sum = 0;
    TRY(multiply_by(model, "a.experts.gate_up_proj", &sum));
    digest = sum;
    return KBIT_OK;
}

static kbit_status run_job(void *user) {
    const job *self = user;
    kbit_checkpoint *model;
    TRY(kbit_checkpoint_open(in_scratch(self->source).text, &model));
    const kbit_status status = self->use(model);
    kbit_checkpoint_close(model);
    return status;
}

/* A sum, since the order of a folder's entries is not fixed. */
static int add_entry(const char *path, const struct stat *facts, int kind, struct FTW *walk) {
    (void)facts, (void)walk;
    uint64_t entry = digest_bytes(0, path, strlen(path));
    FILE *file = kind == FTW_F ? fopen(path, "rb") : NULL;
    char bytes[BUFSIZ];
    for (size_t size; file && (size = fread(bytes, 1, sizeof bytes, file));)
        entry = digest_bytes(entry, bytes, size);
    digest += entry;
    return file ? fclose(file) : 0;
}

static uint64_t inspect_outputs(void *user, const fault_plan *plan) {
    (void)user;
    /* If no rename works any more, an old output that was moved aside must still be there. */
    for (int i = 0; plan->lasting && plan->without_swap && i < 2; i++)
        if (rename(in_scratch(i ? "outputs/.file.kbit-partial/old"
                                : "outputs/.folder.kbit-partial/old")
                       .text,
                   in_scratch(i ? "outputs/file" : "outputs/folder").text) == 0)
            scratch_remove(i ? "outputs/.file.kbit-partial" : "outputs/.folder.kbit-partial");
    nftw(in_scratch("outputs").text, add_entry, WALK_DESCRIPTORS, FTW_PHYS);
    const uint64_t found = digest;
    digest = 0;
    scratch_remove("outputs");
    write_text("outputs/folder/inner/old", "old");
    write_text("outputs/folder/model.safetensors", "old");
    write_framed("outputs/file", "{}", "", 0);
    return found;
}

static void sweep_job(const char *source, kbit_status (*use)(const kbit_checkpoint *)) {
    const scenario test = {run_job, inspect_outputs, &(job){source, use}};
    inspect_outputs(NULL, &(fault_plan){0});
    sweep(&test, (fault_plan){.kind = FAIL_ALLOCATION});
    sweep(&test, (fault_plan){.kind = FAIL_FILE_CALL});
    sweep(&test, (fault_plan){.kind = FAIL_FILE_CALL, .without_swap = true});
}

static void quantizing_a_folder(void **state) {
    (void)state;
    sweep_job("dense", quantize_folder);
}

static void quantizing_a_file(void **state) {
    (void)state;
    sweep_job("dense/first", quantize_file);
}

static void merging_an_adapter(void **state) {
    (void)state;
    sweep_job("nf4", merge_adapter);
}

static void loading_and_comparing(void **state) {
    (void)state;
    sweep_job("nf4", load_and_compare);
}

static void loading_packed_and_dense_layers(void **state) {
    (void)state;
    sweep_job("gptq", multiply_by_both);
    sweep_job("fp8", multiply_by_stack);
}

static void a_product_with_workspace_allocates_nothing(void **state) {
    (void)state;
    static float x[8], y[8], workspace[1 << 16];
    kbit_checkpoint *model;
    const kbit_layer *layer;
    assert_int_equal(kbit_checkpoint_open(in_scratch("gptq").text, &model), KBIT_OK);
    assert_int_equal(kbit_layer_load(model, 0, device, KBIT_F32, &layer), KBIT_OK);
    const kbit_layer_multiply_args args = {sizeof args, KBIT_F32, .m = 1, .x = x, .y = y};
    const kbit_exec exec = {sizeof exec, .workspace = workspace,
                            .workspace_bytes = sizeof workspace};
    for (int lends = 0; lends < 2; lends++) {
        faults_begin((fault_plan){.kind = FAIL_ALLOCATION});
        const kbit_status status = kbit_layer_multiply(layer, &args, lends ? &exec : NULL);
        assert_int_equal(faults_end().calls == 0, lends);
        assert_int_equal(status, KBIT_OK);
    }
    kbit_layer_destroy(layer);
    kbit_checkpoint_close(model);
}

static kbit_status quantize_source(const kbit_checkpoint *model) {
    return quantize_to(model, "nf4", KBIT_FORMAT_NF4);
}

static int set_up(void **state) {
    (void)state;
    write_sources();
    write_packed();
    write_stacks();
    return kbit_context_create(KBIT_ARGS(kbit_context_options, .num_threads = 1), &context) ||
           kbit_device_open(context, "cpu", &device) || run_job(&(job){"dense", quantize_source});
}

static int tear_down(void **state) {
    (void)state;
    kbit_context_destroy(context);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(quantizing_a_folder),
        cmocka_unit_test(quantizing_a_file),
        cmocka_unit_test(merging_an_adapter),
        cmocka_unit_test(loading_and_comparing),
        cmocka_unit_test(loading_packed_and_dense_layers),
        cmocka_unit_test(a_product_with_workspace_allocates_nothing),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
