/* A program as one was written for ABI 1.0. Like the headers beside it, this file never changes.
 *
 *     program QUANTIZED_MODEL
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <kbit/checkpoint.h>

#define EXPECT(condition) expect(condition, #condition)
#define TRY(call) expect((call) == KBIT_OK, #call)

enum { K = 64, CANARY = 0x5eed };

static kbit_device *device;

static void expect(int holds, const char *what) {
    if (holds)
        return;
    fprintf(stderr, "%s failed; the last error is: %s\n", what, kbit_last_error());
    exit(EXIT_FAILURE);
}

static void device_info_stays_in_its_struct(void) {
    struct {
        kbit_device_info info;
        int canary;
    } guarded = {{.struct_size = sizeof guarded.info}, CANARY};
    TRY(kbit_device_get_info(device, &guarded.info));
    EXPECT(guarded.canary == CANARY && strcmp(guarded.info.tiers[0], "portable") == 0);
}

/* NF4 holds 1 and -1 exactly, and so every result here is exact. */
static void quantize_multiply_and_step(void) {
    struct {
        float w[K], x[K], absmax, y, gradient, momentum;
        uint8_t codes[K / 2];
    } host = {.gradient = 8}, *data;
    for (int i = 0; i < K; i++) {
        host.w[i] = i % 2 ? 2 : -2;
        host.x[i] = (float)i;
    }
    TRY(kbit_alloc(device, KBIT_MEMORY_DEVICE, sizeof host, (void **)&data));
    TRY(kbit_upload(device, data, &host, sizeof host, NULL));
    TRY(kbit_quantize4(device,
                       KBIT_ARGS(kbit_quantize4_args, .dtype = KBIT_F32, .type = KBIT_NF4,
                                 .count = K, .block_size = K, .input = data->w,
                                 .codes = data->codes, .absmax = &data->absmax),
                       NULL));
    const kbit_weight4 weight = {sizeof weight, KBIT_NF4, .block_size = K, .codes = data->codes,
                                 .absmax = &data->absmax};
    TRY(kbit_run(device, KBIT_OP_MATMUL4,
                 KBIT_ARGS(kbit_matmul4_args, .dtype = KBIT_F32, .m = 1, .n = 1, .k = K,
                           .x = data->x, .weight = &weight, .y = &data->y),
                 KBIT_ARGS(kbit_exec, .num_threads = 1, .flags = KBIT_EXEC_TRUST_POINTERS)));
    const kbit_optimizer_tensor tensor = {1, &data->y, &data->gradient, .state1 = &data->momentum};
    TRY(kbit_optimizer_step(device,
                            KBIT_ARGS(kbit_optimizer_step_args, .rule = KBIT_MOMENTUM,
                                      .dtype = KBIT_F32, .state_bits = 32, .tensors = &tensor,
                                      .tensor_count = 1, .tensor_stride = sizeof tensor, .step = 1,
                                      .lr = 0.5),
                            NULL));
    TRY(kbit_download(device, &host, data, sizeof host, NULL));
    EXPECT(host.codes[0] == 0x0f && host.absmax == 2 && host.y == K - 4 && host.momentum == 8);
    TRY(kbit_free(device, data));
}

static void load_a_layer(const char *path) {
    kbit_checkpoint *model;
    kbit_module_info module = {.struct_size = sizeof module};
    const kbit_layer *layer;
    TRY(kbit_checkpoint_open(path, &model));
    TRY(kbit_checkpoint_get_module(model, 0, &module));
    TRY(kbit_layer_load(model, 0, device, KBIT_F32, &layer));
    EXPECT(module.format == KBIT_FORMAT_NF4 && module.nested && layer->weight4->scale_codes);
    EXPECT(layer->k == module.shape[1] && layer->weight4->block_size == module.block_size);
    kbit_layer_destroy(layer);
    kbit_checkpoint_close(model);
}

int main(int argc, char **argv) {
    int major;
    kbit_abi_version(&major, NULL);
    EXPECT(argc == 2 && major == KBIT_ABI_MAJOR);
    kbit_context *context;
    TRY(kbit_context_create(KBIT_ARGS(kbit_context_options, .log_level = KBIT_LOG_OFF), &context));
    TRY(kbit_device_open(context, NULL, &device));
    EXPECT(kbit_matmul4(device, NULL, NULL) == KBIT_ERROR_ARGUMENT);
    device_info_stays_in_its_struct();
    quantize_multiply_and_step();
    load_a_layer(argv[1]);
    printf("ok on %s\n", kbit_device_id(device));
    kbit_context_destroy(context);
    return EXIT_SUCCESS;
}
