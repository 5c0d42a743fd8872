/* Binding the runtime's functions, and the structs that changed between its versions. */
#include "backends/hip/api.h"

#include <string.h>

#include "backends/hip/system.h"

/* Offsets in hipDeviceProp_t, which begins with the name. */
struct hip_property_layout {
    const char *function;
    size_t chip, memory_bytes, wave_size, compute_units, cache_bytes, integrated;
};

/* From 6.0 on the old name still exists, but only the new one is sure to stay. */
static const struct hip_property_layout layouts[] = {
    {"hipGetDevicePropertiesR0600", 1160, 288, 308, 388, 616, 396},
    {"hipGetDeviceProperties", 396, 256, 276, 336, 340, 652},
};

enum { OLDEST_MAJOR = 5, ROOMY_STRUCT_BYTES = 8192 };

static bool bind(void *library, const char *name, void *slot) {
    void *address = system_find_function(library, name);
    memcpy(slot, &address, sizeof address);
    return address != NULL;
}

/* Gives the first function that the library lacks, or NULL. */
static const char *bind_all(void *library, hip_api *api) {
#define HIP_NAME_AND_SLOT(result, name, ...) {#name, offsetof(hip_api, name)},
    static const struct {
        const char *name;
        size_t slot;
    } functions[] = {HIP_FUNCTIONS(HIP_NAME_AND_SLOT)};
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++)
        if (!bind(library, functions[i].name, (char *)api + functions[i].slot))
            return functions[i].name;
    for (size_t i = 0; i < sizeof layouts / sizeof *layouts; i++) {
        api->layout = &layouts[i];
        if (bind(library, layouts[i].function, &api->get_properties))
            return NULL;
    }
    return api->layout->function;
}

kbit_status hip_api_open(const kbit_host *host, hip_api *api) {
    void *library = NULL;
    const kbit_status status = system_open_runtime(host, &library, api->path);
    if (status != KBIT_OK)
        return status;
    const char *missing = bind_all(library, api);
    if (missing) {
        host->set_remedy(host, "install ROCm %d.2 or later, or point ROCM_PATH at such an install",
                         OLDEST_MAJOR);
        return host->fail(KBIT_ERROR_PLUGIN, "the HIP runtime %s lacks the function %s", api->path,
                          missing);
    }
    /* With no usable GPU even this call fails; the caller then explains why there is none. */
    if (hip_forget(api, api->hipRuntimeGetVersion(&api->version)) != HIP_SUCCESS)
        api->version = 0;
    return KBIT_OK;
}

hip_error hip_forget(const hip_api *api, hip_error error) {
    if (error != HIP_SUCCESS)
        api->hipGetLastError();
    return error;
}

hip_error hip_read_properties(const hip_api *api, int ordinal, hip_properties *properties) {
    _Alignas(max_align_t) char raw[ROOMY_STRUCT_BYTES] = {0};
    const hip_error error = hip_forget(api, api->get_properties(raw, ordinal));
    *properties = (hip_properties){0};
    memcpy(properties->name, raw, HIP_NAME_SIZE - 1);
    memcpy(properties->chip, raw + api->layout->chip, HIP_NAME_SIZE - 1);
    properties->chip[strcspn(properties->chip, ":")] = '\0';
#define READ_FIELD(field)                                                                          \
    memcpy(&properties->field, raw + api->layout->field, sizeof properties->field)
    READ_FIELD(memory_bytes);
    READ_FIELD(wave_size);
    READ_FIELD(compute_units);
    READ_FIELD(cache_bytes);
    READ_FIELD(integrated);
    return error;
}

hip_place hip_locate(const hip_api *api, const void *pointer, int *ordinal) {
    /* Numbered as from 6.0 on, which put "unregistered" in front. Before, that was an error. */
    enum { TYPE_UNREGISTERED, TYPE_HOST, TYPE_DEVICE, SPARE_WORDS = 16 };
    struct {
        int type, ordinal;
        void *on_device, *on_host;
        int is_managed;
        int spare[SPARE_WORDS];
    } attributes = {0};
    if (hip_forget(api, api->hipPointerGetAttributes(&attributes, pointer)) != HIP_SUCCESS)
        return HIP_PLACE_UNKNOWN;
    const int type = attributes.type + (api->layout != &layouts[0]);
    *ordinal = attributes.ordinal;
    if (type == TYPE_UNREGISTERED)
        return HIP_PLACE_UNKNOWN;
    if (attributes.is_managed || type > TYPE_DEVICE)
        return HIP_PLACE_PAGED;
    return type == TYPE_HOST ? HIP_PLACE_HOST : HIP_PLACE_DEVICE;
}
