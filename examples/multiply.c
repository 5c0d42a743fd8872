/* Loads one 4-bit layer of a checkpoint onto the best device, and multiplies a row of ones by it.
 *
 *     multiply MODEL [MODULE]
 */
#include <stdio.h>
#include <stdlib.h>

#include <kbit/checkpoint.h>

enum { SHOWN_OUTPUTS = 8 };

static void fail(const char *message) {
    fprintf(stderr, "multiply: %s\n", message);
    exit(EXIT_FAILURE);
}

static void check(kbit_status status) {
    if (status != KBIT_OK)
        fail(kbit_last_error());
}

int main(int argc, char **argv) {
    if (argc != 2 && argc != 3)
        fail("usage: multiply MODEL [MODULE]");

    kbit_context *context;
    kbit_device *device;
    check(kbit_context_create(NULL, &context));
    check(kbit_device_open(context, NULL, &device));

    kbit_checkpoint *model;
    const kbit_layer *layer;
    check(kbit_checkpoint_open(argv[1], &model));
    const int64_t module = argc == 3 ? kbit_checkpoint_find_module(model, argv[2]) : 0;
    if (module < 0)
        fail("the model has no quantized module of that name");
    check(kbit_layer_load(model, module, device, KBIT_F32, &layer));
    kbit_checkpoint_close(model);
    if (!layer->weight4)
        fail("that layer is int8, which kbit_int8_linear multiplies");

    const size_t x_bytes = layer->k * sizeof(float);
    const size_t y_bytes = layer->n * sizeof(float);
    float *host_x = malloc(x_bytes);
    float *host_y = malloc(y_bytes);
    if (!host_x || !host_y)
        fail("out of memory");
    for (int64_t i = 0; i < layer->k; i++)
        host_x[i] = 1.0F;

    void *x;
    void *y;
    check(kbit_alloc(device, KBIT_MEMORY_DEVICE, x_bytes, &x));
    check(kbit_alloc(device, KBIT_MEMORY_DEVICE, y_bytes, &y));
    check(kbit_upload(device, x, host_x, x_bytes, NULL));
    check(kbit_matmul4(device,
                       KBIT_ARGS(kbit_matmul4_args, .dtype = KBIT_F32, .m = 1, .n = layer->n,
                                 .k = layer->k, .x = x, .weight = layer->weight4,
                                 .bias = layer->bias, .y = y),
                       NULL));
    check(kbit_download(device, host_y, y, y_bytes, NULL));

    printf("%lld x %lld %s on %s\n", (long long)layer->n, (long long)layer->k,
           kbit_format_name(layer->format), kbit_device_id(device));
    for (int64_t i = 0; i < layer->n && i < SHOWN_OUTPUTS; i++)
        printf("y[%lld] = %.6f\n", (long long)i, host_y[i]);

    free(host_x);
    free(host_y);
    kbit_free(device, x);
    kbit_free(device, y);
    kbit_layer_destroy(layer);
    kbit_context_destroy(context);
    return EXIT_SUCCESS;
}
