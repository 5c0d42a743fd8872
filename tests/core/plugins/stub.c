/* A plugin with devices and no ops. Each FAULT_ macro breaks it in one way. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "kbit/plugin.h"

#ifndef KINDS
#define KINDS KBIT_DEVICE_DISCRETE_GPU
#endif

#if defined(FAULT_UNDEFINED_FUNCTION)
void absent(void) __asm__(
    "_Z36__device_stub__kOptimizer32bit1StateI12hip_bfloat16Li2EEvPT_S2_PfS3_ffffffiffbi");
#elif defined(FAULT_UNDEFINED_DATA)
extern int absent_table[];
#elif defined(FAULT_DEPENDENCY)
int dependency_function(void);
#endif

static const kbit_device_kind kinds[] = {KINDS};

static kbit_status create(const kbit_host *host, void **instance, int32_t *device_count) {
    *instance = (void *)host;
    *device_count = sizeof kinds / sizeof *kinds;
#if defined(FAULT_FAILING_INIT)
    host->set_remedy(host, "reload the driver");
    return host->fail(KBIT_ERROR_DEVICE, "the driver said 999\033[2J");
#elif defined(FAULT_SILENT_INIT)
    return KBIT_ERROR_DEVICE;
#elif defined(FAULT_NO_DEVICE)
    host->set_remedy(host, "plug one in");
    return host->fail(KBIT_ERROR_NO_DEVICE, "the bus is empty");
#elif defined(FAULT_CRASH)
    puts("driver chatter");
    fflush(stdout);
    abort();
#elif defined(FAULT_EXIT)
    exit(EXIT_SUCCESS);
#elif defined(FAULT_HANG)
    pause();
#endif
    return KBIT_OK;
}

static kbit_status get_device(void *instance, int32_t index, void **device,
                              kbit_device_info *info) {
    *device = instance;
    info->name = "Stub";
    info->kind = kinds[index];
    info->memory_total = 1000000000;
    info->tier_count = 3;
#if defined(FAULT_UNSUPPORTED)
    info->arch = "chip0";
    info->unsupported = info->kind == KBIT_DEVICE_DISCRETE_GPU;
#endif
    return KBIT_OK;
}

/* The missing symbols are used only here, so a loader that binds lazily would accept the file. */
static kbit_status prepare(void *device) {
    const kbit_host *host = device;
    int failure = 0;
#if defined(FAULT_UNDEFINED_FUNCTION)
    absent();
#elif defined(FAULT_UNDEFINED_DATA)
    failure = absent_table[0];
#elif defined(FAULT_DEPENDENCY)
    failure = dependency_function();
#elif defined(FAULT_FAILING_PREPARE)
    failure = 1;
#endif
    return failure ? host->fail(KBIT_ERROR_DEVICE, "no code fits the chip") : KBIT_OK;
}

static void get_usage(void *device, kbit_device_usage *usage) {
    (void)device;
    usage->temperature_millicelsius = 45000;
}

static const char *const tiers[] = {"portable", "wide", "wider", "widest", NULL};
static const char *const targets[] = {"chip1", "chip2", NULL};

#if defined(FAULT_NO_ENTRY)
KBIT_EXPORT const kbit_plugin *another_entry(uint32_t abi_major, uint32_t abi_minor);
#define kbit_plugin_entry another_entry
#endif

const kbit_plugin *kbit_plugin_entry(uint32_t abi_major, uint32_t abi_minor) {
    (void)abi_major, (void)abi_minor;
    static kbit_plugin table = {
        .struct_size = sizeof table,
        .abi_major = KBIT_ABI_MAJOR,
        .version = "7.10",
        .targets = targets,
        .tiers = tiers,
        .create = create,
        .get_device = get_device,
        .prepare = prepare,
        .get_usage = get_usage,
    };
#if defined(FAULT_OTHER_ABI)
    table.abi_major = KBIT_ABI_MAJOR + 1;
#elif defined(FAULT_SHORT_TABLE)
    table.struct_size = offsetof(kbit_plugin, get_device);
#endif
    return &table;
}
