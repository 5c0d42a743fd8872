#include "common/platform/dxgi_windows.h"
#include "core/gpus/survey.h"

static void describe(found_gpu *gpu, const dxgi_gpu *adapter) {
    SET_TEXT(gpu->name, adapter->name);
    SET_TEXT(gpu->driver, "WDDM");
    SET_TEXT(gpu->driver_version, adapter->driver_version);
    const bool unified = adapter->kind == DXGI_KIND_UNIFIED;
    if (adapter->kind != DXGI_KIND_UNKNOWN)
        gpu->info.kind = gpu_kind(unified);
    gpu->info.memory_total =
        unified || !adapter->dedicated_bytes ? dxgi_larger_pool(adapter) : adapter->dedicated_bytes;
    gpu->info.memory_dedicated = adapter->dedicated_bytes;
    gpu->info.memory_shared = adapter->shared_bytes;
}

void survey_system(survey *found) {
    dxgi_gpu adapters[DXGI_MOST_GPUS];
    const int count = dxgi_list_gpus(adapters);
    for (int i = 0; i < count; i++) {
        const gpu_vendor maker = gpu_vendor_with_id(adapters[i].vendor_id);
        found_gpu *gpu =
            maker == GPU_OTHER ? NULL : survey_add(found, maker, adapters[i].device_id, "");
        if (gpu)
            describe(gpu, &adapters[i]);
    }
}
