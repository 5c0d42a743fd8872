/* Loads one layer of a checkpoint onto the best device, and multiplies a row of ones by it. The
 * layer may be dense or in any format. Without a name it is the first quantized module.
 *
 *     multiply MODEL [LAYER]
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
        fail("usage: multiply MODEL [LAYER]");

    kbit_context *context;
    kbit_device *device;
    check(kbit_context_create(NULL, &context));
    check(kbit_device_open(context, NULL, &device));

    kbit_checkpoint *model;
    const kbit_layer *layer;
    check(kbit_checkpoint_open(argv[1], &model));
    if (argc == 3)
        check(kbit_layer_load_named(model, argv[2], device, KBIT_F32, &layer));
    else
        check(kbit_layer_load(model, 0, device, KBIT_F32, &layer));
    kbit_checkpoint_close(model);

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

    const kbit_layer_multiply_args *args =
        KBIT_ARGS(kbit_layer_multiply_args, .dtype = KBIT_F32, .m = 1, .x = x, .y = y);
    kbit_plan plan = {.struct_size = sizeof plan};
    check(kbit_layer_multiply_query(layer, args, NULL, &plan));
    kbit_exec exec = {.struct_size = sizeof exec, .workspace_bytes = plan.workspace_bytes};
    check(kbit_alloc(device, KBIT_MEMORY_DEVICE, exec.workspace_bytes, &exec.workspace));
    check(kbit_layer_multiply(layer, args, &exec));
    check(kbit_download(device, host_y, y, y_bytes, NULL));

    printf("%lld x %lld %s on %s\n", (long long)layer->n, (long long)layer->k,
           kbit_format_name(layer->format), kbit_device_id(device));
    for (int64_t i = 0; i < layer->n && i < SHOWN_OUTPUTS; i++)
        printf("y[%lld] = %.6f\n", (long long)i, host_y[i]);

    free(host_x);
    free(host_y);
    kbit_free(device, x);
    kbit_free(device, y);
    kbit_free(device, exec.workspace);
    kbit_layer_destroy(layer);
    kbit_context_destroy(context);
    return EXIT_SUCCESS;
}
