/* A plugin written for ABI 1.0, when a weight that was not NF4 could only be FP4. Given any
 * product, it reports success and writes nothing, so a call that reaches it shows. With
 * UNDERSTOOD_MINOR it stands for a later one. */
#include <kbit/plugin.h>

static kbit_status multiply(void *device, const kbit_matmul4_args *args, kbit_call *call) {
    (void)device, (void)args;
    call->kernel = "of 1.0";
    return KBIT_OK;
}

static kbit_status start(const kbit_host *host, void **instance, int32_t *count) {
    *count = 1;
    *instance = (void *)host;
    return KBIT_OK;
}

static kbit_status describe(void *instance, int32_t index, void **device, kbit_device_info *info) {
    (void)index;
    *device = instance;
    info->name = "A processor of 1.0";
    info->kind = KBIT_DEVICE_CPU;
    return KBIT_OK;
}

const kbit_plugin *kbit_plugin_entry(uint32_t abi_major, uint32_t abi_minor) {
    static const kbit_op_table ops = {sizeof ops, .matmul4 = multiply};
    static kbit_plugin table = {sizeof table,    KBIT_ABI_MAJOR,         KBIT_ABI_MINOR,
                                .create = start, .get_device = describe, .ops = &ops};
    (void)abi_major, (void)abi_minor;
#ifdef UNDERSTOOD_MINOR
    table.understood_minor = UNDERSTOOD_MINOR;
#endif
    return &table;
}
