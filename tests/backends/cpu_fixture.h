/* What the tests of the CPU plugin share. */
#ifndef KBIT_TESTS_BACKENDS_CPU_FIXTURE_H
#define KBIT_TESTS_BACKENDS_CPU_FIXTURE_H

#include "kbit/kbit.h"
#include "tests/unit.h"

#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if ((call) != KBIT_OK)                                                                     \
            fail_msg("%s", kbit_last_error());                                                     \
    } while (0)

/* In a context of its own that reads no variable. Either argument may be NULL. */
static inline kbit_device *open_cpu(const char *tier, const char *sysroot) {
    kbit_context *context = NULL;
    kbit_device *device = NULL;
    assert_ok(
        kbit_context_create(KBIT_ARGS(kbit_context_options, .kernels = tier, .sysroot = sysroot,
                                      .flags = KBIT_CONTEXT_IGNORE_ENVIRONMENT),
                            &context));
    assert_ok(kbit_device_open(context, "cpu", &device));
    return device;
}

static inline void close_cpu(kbit_device *device) {
    kbit_context_destroy(kbit_device_context(device));
}

static inline kbit_device_info info_of(kbit_device *device) {
    kbit_device_info info = {.struct_size = sizeof info};
    assert_ok(kbit_device_get_info(device, &info));
    return info;
}

static inline void for_each_tier(void (*test)(kbit_device *device)) {
    kbit_device *highest = open_cpu(NULL, NULL);
    const kbit_device_info info = info_of(highest);
    for (int tier = 0; tier < info.tier_count; tier++) {
        kbit_device *device = open_cpu(info.tiers[tier], NULL);
        test(device);
        close_cpu(device);
    }
    close_cpu(highest);
}

#endif
