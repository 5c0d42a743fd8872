/* Loads a quantized module onto a device. */
#include "checkpoint/schemes/scheme.h"

static kbit_status load_bias(const kbit_checkpoint *model, const stored_tensor *bias,
                             loaded_layer *loaded) {
    const size_t bytes = bias->count * kbit_dtype_size(loaded->layer.dtype);
    void *values = malloc(bytes);
    if (!values)
        return OUT_OF_MEMORY();
    kbit_status status =
        model_read_values(model, bias, 0, bias->count, loaded->layer.dtype, values);
    if (status == KBIT_OK)
        status = device_pool_upload(&loaded->pool, values, bytes, &loaded->layer.bias);
    free(values);
    return status;
}

static kbit_status load(const kbit_checkpoint *model, const stored_module *module,
                        loaded_layer *loaded) {
    TRY(module->scheme->load(model, module, loaded));
    if (module->bias && module->n > 0)
        TRY(load_bias(model, module->bias, loaded));
    return kbit_stream_synchronize(loaded->pool.device, NULL);
}

kbit_status kbit_layer_load(const kbit_checkpoint *checkpoint, int64_t module, kbit_device *device,
                            kbit_dtype dtype, const kbit_layer **layer) {
    REQUIRE(layer);
    *layer = NULL;
    REQUIRE(checkpoint);
    REQUIRE(device);
    TRY(check_number("module", module, checkpoint->module_count));
    TRY(check_optional_dtype(dtype));
    const stored_module *stored = &checkpoint->modules[module];
    loaded_layer *loaded = calloc(1, sizeof *loaded);
    if (!loaded)
        return OUT_OF_MEMORY();
    loaded->pool.device = device;
    loaded->layer = (kbit_layer){.struct_size = sizeof loaded->layer,
                                 .format = stored->format,
                                 .dtype = dtype ? dtype : stored->dtype,
                                 .n = stored->n,
                                 .k = stored->k};
    const kbit_status status = load(checkpoint, stored, loaded);
    if (status == KBIT_OK)
        *layer = &loaded->layer;
    else
        kbit_layer_destroy(&loaded->layer);
    return status;
}

void kbit_layer_destroy(const kbit_layer *layer) {
    if (!layer)
        return;
    loaded_layer *loaded = (loaded_layer *)layer;
    device_pool_release(&loaded->pool);
    kbit_codebook_destroy(loaded->weight.codebook);
    kbit_codebook_destroy(loaded->weight.nested_codebook);
    free(loaded);
}
