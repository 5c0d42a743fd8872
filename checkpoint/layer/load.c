/* Loads a module onto a device. */
#include "checkpoint/layer/load.h"

#include "checkpoint/layer/dense.h"
#include "checkpoint/schemes/modules.h"

static kbit_status fill(const kbit_checkpoint *model, const stored_module *module,
                        loaded_layer *loaded) {
    kbit_layer *layer = &loaded->layer;
    TRY(module->scheme->load(model, module, loaded));
    if (module->bias && module->n > 0 && !loaded->is_exact)
        TRY(device_pool_load_values(&loaded->pool, model, module->bias, layer->dtype, false,
                                    &layer->bias));
    return kbit_stream_synchronize(loaded->pool.device, NULL);
}

static kbit_status load(const kbit_checkpoint *model, const stored_module *module,
                        kbit_device *device, kbit_dtype dtype, bool is_exact,
                        const kbit_layer **layer) {
    TRY(check_optional_dtype(dtype));
    loaded_layer *loaded = calloc(1, sizeof *loaded);
    if (!loaded)
        return OUT_OF_MEMORY();
    loaded->pool.device = device;
    loaded->is_exact = is_exact;
    loaded->layer = (kbit_layer){.struct_size = sizeof loaded->layer,
                                 .format = module->format,
                                 .dtype = dtype ? dtype : module->dtype,
                                 .n = module->n,
                                 .k = module->k,
                                 .groups = module->rank == 3 ? module->shape[0] : 0};
    const kbit_status status = fill(model, module, loaded);
    if (status == KBIT_OK)
        *layer = &loaded->layer;
    else
        kbit_layer_destroy(&loaded->layer);
    return status;
}

kbit_status layer_load_exactly(const kbit_checkpoint *model, const stored_module *module,
                               kbit_device *device, const kbit_layer **layer) {
    return load(model, module, device, 0, true, layer);
}

kbit_status kbit_layer_load(const kbit_checkpoint *checkpoint, int64_t module, kbit_device *device,
                            kbit_dtype dtype, const kbit_layer **layer) {
    REQUIRE(layer);
    *layer = NULL;
    REQUIRE(checkpoint);
    REQUIRE(device);
    if (module >= (int64_t)checkpoint->module_count)
        TRY(model_check_readable(checkpoint));
    TRY(check_number("module", module, checkpoint->module_count));
    return load(checkpoint, &checkpoint->modules[module], device, dtype, false, layer);
}

kbit_status kbit_layer_load_named(const kbit_checkpoint *checkpoint, const char *name,
                                  kbit_device *device, kbit_dtype dtype, const kbit_layer **layer) {
    REQUIRE(layer);
    *layer = NULL;
    REQUIRE(checkpoint);
    REQUIRE(name);
    REQUIRE(device);
    const stored_module *module = model_module(checkpoint, name);
    if (module)
        return load(checkpoint, module, device, dtype, false, layer);
    /* In a form that kbit does not read, weights that look dense may still need scales. */
    TRY(model_check_readable(checkpoint));
    stored_module dense;
    TRY(find_dense_module(checkpoint, name, &dense));
    return load(checkpoint, &dense, device, dtype, false, layer);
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
