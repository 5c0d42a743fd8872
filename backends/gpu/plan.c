#include "backends/gpu/plan.h"

_Static_assert(GPU_F32 == KBIT_F32 && GPU_F16 == KBIT_F16 && GPU_BF16 == KBIT_BF16,
               "kernels take a kbit_dtype as it is");

#define GPU_OP_SLOT(name) .name = gpu_##name,
const kbit_op_table gpu_ops = {.struct_size = sizeof(kbit_op_table), GPU_OPS(GPU_OP_SLOT)};

kbit_status gpu_launch(gpu_device *device, const kbit_call *call, gpu_kernel kernel, int64_t items,
                       int resident, const void *params, size_t params_size) {
    if (call->query)
        return KBIT_OK;
    const int64_t groups = gpu_min(items, (int64_t)device->compute_units * resident);
    return device->backend->launch(device, kernel, groups > 0 ? (uint32_t)groups : 1, params,
                                   params_size, call->stream);
}

kbit_status gpu_decline(const gpu_device *device, const char *kernel, const char *reason) {
    device->host->log(device->host, KBIT_LOG_DEBUG, "%s gives way: %s", kernel, reason);
    return KBIT_ERROR_UNSUPPORTED;
}

kbit_status gpu_leave_to_core(const gpu_device *device, const char *what) {
    return device->host->fail(KBIT_ERROR_UNSUPPORTED, "no kernel fuses %s in this call", what);
}

void *gpu_want_workspace(kbit_call *call, int64_t bytes) {
    const size_t start = call->workspace_wanted;
    call->workspace_wanted +=
        (size_t)gpu_divide_up(bytes, KBIT_WORKSPACE_ALIGNMENT) * KBIT_WORKSPACE_ALIGNMENT;
    return gpu_has_workspace(call) ? (char *)call->workspace + start : NULL;
}

bool gpu_has_workspace(const kbit_call *call) {
    return call->workspace && call->workspace_bytes >= call->workspace_wanted;
}
