#include "common/platform/dxgi_windows.h"

#define COBJMACROS
#define INITGUID
#include <dxgi1_4.h>
#include <stdio.h>

typedef HRESULT WINAPI factory_maker(REFIID kind, void **factory);

/* A GPU whose memory is all RAM has nothing that is not local to it. */
static dxgi_kind kind_of(IDXGIAdapter1 *adapter) {
    IDXGIAdapter3 *newer;
    if (FAILED(IDXGIAdapter1_QueryInterface(adapter, &IID_IDXGIAdapter3, (void **)&newer)))
        return DXGI_KIND_UNKNOWN;
    DXGI_QUERY_VIDEO_MEMORY_INFO distant;
    const HRESULT result =
        IDXGIAdapter3_QueryVideoMemoryInfo(newer, 0, DXGI_MEMORY_SEGMENT_GROUP_NON_LOCAL, &distant);
    IDXGIAdapter3_Release(newer);
    if (FAILED(result))
        return DXGI_KIND_UNKNOWN;
    return distant.Budget ? DXGI_KIND_DISCRETE : DXGI_KIND_UNIFIED;
}

static void read_driver_version(IDXGIAdapter1 *adapter, dxgi_gpu *gpu) {
    LARGE_INTEGER version;
    if (SUCCEEDED(IDXGIAdapter1_CheckInterfaceSupport(adapter, &IID_IDXGIDevice, &version)))
        snprintf(gpu->driver_version, sizeof gpu->driver_version, "%u.%u.%u.%u",
                 HIWORD(version.HighPart), LOWORD(version.HighPart), HIWORD(version.LowPart),
                 LOWORD(version.LowPart));
}

static BOOL describe(IDXGIAdapter1 *adapter, dxgi_gpu *gpu) {
    DXGI_ADAPTER_DESC1 facts;
    if (FAILED(IDXGIAdapter1_GetDesc1(adapter, &facts)) || facts.Flags & DXGI_ADAPTER_FLAG_SOFTWARE)
        return FALSE;
    *gpu = (dxgi_gpu){
        .vendor_id = facts.VendorId,
        .device_id = facts.DeviceId,
        .kind = kind_of(adapter),
        .dedicated_bytes = (int64_t)(facts.DedicatedVideoMemory + facts.DedicatedSystemMemory),
        .shared_bytes = (int64_t)facts.SharedSystemMemory,
    };
    facts.Description[ARRAYSIZE(facts.Description) - 1] = L'\0';
    WideCharToMultiByte(CP_UTF8, 0, facts.Description, -1, gpu->name, sizeof gpu->name, NULL, NULL);
    read_driver_version(adapter, gpu);
    return TRUE;
}

int dxgi_list_gpus(dxgi_gpu gpus[DXGI_MOST_GPUS]) {
    /* Loaded only now, and for good: it is slow to load, and a minimal Windows lacks it. */
    HMODULE library = LoadLibraryExW(L"dxgi.dll", NULL, LOAD_LIBRARY_SEARCH_SYSTEM32);
    factory_maker *make_factory =
        library ? (factory_maker *)(void *)GetProcAddress(library, "CreateDXGIFactory1") : NULL;
    IDXGIFactory1 *factory;
    if (!make_factory || FAILED(make_factory(&IID_IDXGIFactory1, (void **)&factory)))
        return 0;
    int count = 0;
    IDXGIAdapter1 *adapter;
    for (UINT i = 0;
         count < DXGI_MOST_GPUS && SUCCEEDED(IDXGIFactory1_EnumAdapters1(factory, i, &adapter));
         i++) {
        count += describe(adapter, &gpus[count]);
        IDXGIAdapter1_Release(adapter);
    }
    IDXGIFactory1_Release(factory);
    return count;
}
