/* The CPU plugin's entry point and its one device. */
#include <stdlib.h>

#include "backends/cpu/ops/ops.h"
#include "backends/cpu/os/system.h"
#include "common/numerics/codebooks.h"

enum { PRIVATE_CACHE_LEVEL = 2, USUAL_PRIVATE_CACHE_BYTES = 1 << 20 };

static kbit_status create(const kbit_host *host, void **instance, int32_t *device_count) {
    cpu_device *device = calloc(1, sizeof *device);
    if (!device)
        return host->fail(KBIT_ERROR_MEMORY, "cannot allocate the CPU device");
    device->host = host;
    device->usable_cpus = system_usable_cpus(host->sysroot);
    device->tier_count = cpu_kernels_init(device->tiers);
    atomic_init(&device->spare_scratch, NULL);
    system_guard_fork();
    *instance = device;
    *device_count = 1;
    return KBIT_OK;
}

static void destroy(void *instance) {
    cpu_device *device = instance;
    free(atomic_load(&device->spare_scratch));
    free(device);
}

static kbit_status get_device(void *instance, int32_t index, void **handle,
                              kbit_device_info *info) {
    (void)index;
    cpu_device *device = instance;
    const char *sysroot = device->host->sysroot;
    system_cpu_name(sysroot, device->name, sizeof device->name);
    info->name = device->name;
    info->arch = CPU_ARCH;
    info->bus_id = "";
    info->kind = KBIT_DEVICE_CPU;
    info->memory_total = (uint64_t)max64(system_memory_total(sysroot), 0);
    info->cache_bytes = (uint64_t)system_cache_bytes(sysroot, 0);
    info->compute_units = cpu_default_threads(device);
    info->tier_count = device->tier_count;
    *handle = device;
    return KBIT_OK;
}

static void build_table(code_table *table, const float *values, int size, bool sorted) {
    const fenv_t environment = enter_default_arithmetic();
    code_table_build(table, values, size, sorted);
    fesetenv(&environment);
}

static kbit_status prepare(void *handle) {
    cpu_device *device = handle;
    const int64_t cache = system_cache_bytes(device->host->sysroot, PRIVATE_CACHE_LEVEL);
    device->private_cache_bytes = cache ? cache : USUAL_PRIVATE_CACHE_BYTES;
    build_table(&device->nested_table, dynamic_signed_values, CODE_TABLE_SIZE, true);
    return KBIT_OK;
}

static void get_usage(void *handle, kbit_device_usage *usage) {
    const cpu_device *device = handle;
    usage->memory_free = system_memory_available(device->host->sysroot);
}

static kbit_status codebook_create(void *handle, const kbit_codebook *codebook, void **state) {
    const cpu_device *device = handle;
    cpu_codebook *kept = malloc(sizeof *kept);
    if (!kept)
        return device->host->fail(KBIT_ERROR_MEMORY, "cannot allocate a codebook's search table");
    build_table(&kept->table, codebook->values, codebook->size, codebook->sorted != 0);
    char *aligned = (char *)kept->storage + (0 - (uintptr_t)kept->storage) % CACHE_LINE;
    kept->values = memcpy(aligned, codebook->values, (size_t)codebook->size * sizeof(float));
    *state = kept;
    return KBIT_OK;
}

static void codebook_destroy(void *handle, void *state) {
    (void)handle;
    free(state);
}

#define CPU_DEFINE_SLOT(name)                                                                      \
    static kbit_status name(void *device, const kbit_##name##_args *args, kbit_call *call) {       \
        const fenv_t environment = enter_default_arithmetic();                                     \
        const kbit_status status = cpu_##name(device, args, call);                                 \
        fesetenv(&environment);                                                                    \
        return status;                                                                             \
    }
CPU_OPS(CPU_DEFINE_SLOT)

const kbit_plugin *kbit_plugin_entry(uint32_t abi_major, uint32_t abi_minor) {
    (void)abi_major;
    (void)abi_minor;
#define CPU_OP_SLOT(name) .name = (name),
    static const kbit_op_table ops = {.struct_size = sizeof ops, CPU_OPS(CPU_OP_SLOT)};
#undef CPU_OP_SLOT
    static const char *const targets[] = {CPU_ARCH, NULL};
    static const kbit_plugin plugin = {
        .struct_size = sizeof plugin,
        .abi_major = KBIT_ABI_MAJOR,
        .abi_minor = KBIT_ABI_MINOR,
        .understood_minor = 2,
        .priority = KBIT_PRIORITY_BUILT_IN,
        .version = KBIT_VERSION,
        .targets = targets,
        .tiers = cpu_tier_names,
        .create = create,
        .destroy = destroy,
        .get_device = get_device,
        .prepare = prepare,
        .get_usage = get_usage,
        .codebook_create = codebook_create,
        .codebook_destroy = codebook_destroy,
        .ops = &ops,
    };
    return &plugin;
}
