/* Loads a quantized module onto a device. */
#include "checkpoint/model/device.h"

typedef struct {
    kbit_layer layer; /* first, so that the caller's pointer leads back here */
    kbit_weight4 weight;
    device_pool pool;
} loaded_layer;

/* Leaves *codebook NULL if the file has the standard values, for which kernels may be faster. */
static kbit_status load_codebook(const kbit_checkpoint *model, const stored_tensor *tensor,
                                 kbit_codebook_id standard, kbit_device *device,
                                 const kbit_codebook **codebook) {
    float values[CODEBOOK8_SIZE];
    TRY(model_read(model, tensor, 0, tensor->bytes, values));
    if (memcmp((const void *)values, (const void *)kbit_codebook_values(standard, NULL),
               tensor->bytes) == 0)
        return KBIT_OK;
    const kbit_status status = kbit_codebook_create(device, values, (int)tensor->count, codebook);
    if (status == KBIT_ERROR_ARGUMENT)
        return MALFORMED("%s: tensor '%s': %s", model->path, tensor->name, kbit_last_error());
    return status;
}

static kbit_status load_weight4(const kbit_checkpoint *model, const stored_module *module,
                                loaded_layer *loaded) {
    device_pool *pool = &loaded->pool;
    kbit_weight4 *weight = &loaded->weight;
    const bool nf4 = module->format == KBIT_FORMAT_NF4;
    *weight = (kbit_weight4){.struct_size = sizeof *weight,
                             .type = nf4 ? KBIT_NF4 : KBIT_FP4,
                             .nested_offset = module->nested_offset,
                             .block_size = module->block_size};
    loaded->layer.weight4 = weight;
    TRY(device_pool_load(pool, model, module->codes, &weight->codes));
    TRY(load_codebook(model, module->codebook, nf4 ? KBIT_CODEBOOK_NF4 : KBIT_CODEBOOK_FP4,
                      pool->device, &weight->codebook));
    if (!module->nested_absmax)
        return device_pool_load(pool, model, module->absmax, &weight->absmax);
    TRY(device_pool_load(pool, model, module->absmax, &weight->scale_codes));
    TRY(device_pool_load(pool, model, module->nested_absmax, &weight->nested_absmax));
    return load_codebook(model, module->nested_codebook, KBIT_CODEBOOK_DYNAMIC_SIGNED, pool->device,
                         &weight->nested_codebook);
}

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
    if (module->format == KBIT_FORMAT_INT8) {
        TRY(device_pool_load(&loaded->pool, model, module->codes, &loaded->layer.int8_codes));
        TRY(device_pool_load(&loaded->pool, model, module->absmax, &loaded->layer.int8_absmax));
    } else {
        TRY(load_weight4(model, module, loaded));
    }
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
