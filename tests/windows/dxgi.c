/* A dxgi.dll for tests. STAND_IN_ADAPTERS lists its adapters, each ended by a semicolon:
 *
 *     VENDOR DEVICE DEDICATED_MB SHARED_MB KIND NAME;
 *
 * KIND is d for discrete, u for unified, s for software, or o for a driver too old to tell. */
#define INITGUID
#include <dxgi1_4.h>
#include <stdlib.h>
#include <wchar.h>

#define MEGABYTE 1000000ULL

typedef struct {
    IDXGIAdapter3 object;
    DXGI_ADAPTER_DESC1 facts;
    wchar_t kind;
    ULONG references;
} adapter;

static HRESULT WINAPI query_adapter(IDXGIAdapter3 *self, REFIID wanted, void **result) {
    if (((adapter *)self)->kind == L'o' || !IsEqualGUID(wanted, &IID_IDXGIAdapter3))
        return E_NOINTERFACE;
    ((adapter *)self)->references++;
    *result = self;
    return S_OK;
}

static ULONG WINAPI release_adapter(IDXGIAdapter3 *self) {
    const ULONG left = --((adapter *)self)->references;
    if (!left)
        free(self);
    return left;
}

static HRESULT WINAPI describe(IDXGIAdapter3 *self, DXGI_ADAPTER_DESC1 *facts) {
    *facts = ((adapter *)self)->facts;
    return S_OK;
}

static HRESULT WINAPI give_version(IDXGIAdapter3 *self, REFGUID wanted, LARGE_INTEGER *version) {
    (void)self;
    version->HighPart = MAKELONG(0, 32);
    version->LowPart = MAKELONG(4002, 21025);
    return IsEqualGUID(wanted, &IID_IDXGIDevice) ? S_OK : DXGI_ERROR_UNSUPPORTED;
}

static HRESULT WINAPI give_budget(IDXGIAdapter3 *self, UINT node, DXGI_MEMORY_SEGMENT_GROUP group,
                                  DXGI_QUERY_VIDEO_MEMORY_INFO *memory) {
    const adapter *own = (adapter *)self;
    const UINT64 distant = own->kind == L'u' ? 0 : own->facts.SharedSystemMemory;
    const UINT64 all = own->facts.DedicatedVideoMemory + own->facts.SharedSystemMemory;
    *memory = (DXGI_QUERY_VIDEO_MEMORY_INFO){
        .Budget = group == DXGI_MEMORY_SEGMENT_GROUP_LOCAL ? all - distant : distant};
    return node ? E_INVALIDARG : S_OK;
}

static void read_adapter(wchar_t *text, adapter *made) {
    made->facts.VendorId = wcstoul(text, &text, 16);
    made->facts.DeviceId = wcstoul(text, &text, 16);
    made->facts.DedicatedVideoMemory = wcstoul(text, &text, 10) * MEGABYTE;
    made->facts.SharedSystemMemory = wcstoul(text, &text, 10) * MEGABYTE;
    made->kind = text[1];
    made->facts.Flags = made->kind == L's' ? DXGI_ADAPTER_FLAG_SOFTWARE : 0;
    wmemcpy(made->facts.Description, text + 3, wcscspn(text + 3, L";"));
}

static HRESULT WINAPI enumerate(IDXGIFactory1 *self, UINT index, IDXGIAdapter1 **result) {
    static IDXGIAdapter3Vtbl methods = {.QueryInterface = query_adapter,
                                        .Release = release_adapter,
                                        .GetDesc1 = describe,
                                        .CheckInterfaceSupport = give_version,
                                        .QueryVideoMemoryInfo = give_budget};
    (void)self;
    wchar_t *text = _wgetenv(L"STAND_IN_ADAPTERS");
    for (; text && *text && index > 0; index--)
        text = wcschr(text, L';') + 1;
    adapter *made = text && *text ? calloc(1, sizeof *made) : NULL;
    if (!made)
        return DXGI_ERROR_NOT_FOUND;
    *made = (adapter){.object = {&methods}, .references = 1};
    read_adapter(text, made);
    *result = (IDXGIAdapter1 *)made;
    return S_OK;
}

static ULONG WINAPI release_factory(IDXGIFactory1 *self) {
    (void)self;
    return 0;
}

HRESULT WINAPI CreateDXGIFactory1(REFIID wanted, void **result) {
    static IDXGIFactory1Vtbl methods = {.Release = release_factory, .EnumAdapters1 = enumerate};
    static IDXGIFactory1 factory = {&methods};
    *result = &factory;
    return IsEqualGUID(wanted, &IID_IDXGIFactory1) ? S_OK : E_NOINTERFACE;
}
