/* Built against the headers of a minor version that test_abi.py makes up: there is an op `added`,
 * and each struct ends in `newest`. It aborts unless the core treats both as plugin.h promises. */
#undef NDEBUG
#include <assert.h>
#include <stdlib.h>

#include <kbit/plugin.h>

static kbit_status create(const kbit_host *host, void **instance, int32_t *device_count) {
    assert(host->struct_size < sizeof *host && !host->newest);
    *instance = (void *)host;
    *device_count = 1;
    return KBIT_OK;
}

static kbit_status get_device(void *host, int32_t index, void **device, kbit_device_info *info) {
    assert(index == 0 && !info->newest);
    info->name = "from the next minor version";
    info->kind = KBIT_DEVICE_CPU;
    info->newest = *device = host;
    return KBIT_OK;
}

static void get_usage(void *device, kbit_device_usage *usage) {
    assert(!usage->newest);
    usage->newest = device;
}

static kbit_status dequantize4(void *device, const kbit_dequantize4_args *args, kbit_call *call) {
    const kbit_weight4 *weight = args->weight;
    assert(!args->newest && !weight->newest && !weight->codebook->newest && !call->newest);
    call->newest = device;
    if (args->dtype != KBIT_F32 || !weight->absmax)
        return ((kbit_host *)device)->fail(KBIT_ERROR_UNSUPPORTED, "only plain scales in f32");
    call->kernel = "newer";
    for (int64_t i = args->first; !call->query && i < args->first + args->count; i++)
        ((float *)args->output)[i - args->first] =
            weight->codebook->values[weight->codes[i / 2] >> (i % 2 ? 0 : 4) & 15] *
            weight->absmax[i / weight->block_size];
    return KBIT_OK;
}

static kbit_status added(void *device, const kbit_added_args *args, kbit_call *call) {
    (void)device, (void)args, (void)call;
    abort();
}

static kbit_op_table ops = {
    .struct_size = sizeof ops, .dequantize4 = dequantize4, .added = added, .newest = &ops};
static const kbit_plugin table = {sizeof table,           KBIT_ABI_MAJOR, KBIT_ABI_MINOR,
                                  .create = create,       .ops = &ops,    .get_device = get_device,
                                  .get_usage = get_usage, .newest = &ops};

const kbit_plugin *kbit_plugin_entry(uint32_t core_major, uint32_t core_minor) {
    assert(core_major == KBIT_ABI_MAJOR && core_minor + 1 == KBIT_ABI_MINOR);
    return &table;
}
