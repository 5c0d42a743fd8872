/* The fake plugin lends some of the CPU plugin's kernels to a device with memory of its own. A test
 * finds `fake_controls` in it, and sets them before it makes a context. */
#ifndef KBIT_TESTS_CORE_FAKE_H
#define KBIT_TESTS_CORE_FAKE_H

#include <stdatomic.h>
#include <stdbool.h>

#include "kbit/plugin.h"

#define OP_BIT(constant) (1U << KBIT_OP_##constant)

typedef struct {
    uint32_t ops;      /* the slots that it fills */
    uint32_t declines; /* those of them that answer KBIT_ERROR_UNSUPPORTED */
    bool host_memory;  /* it has no runtime table */
    int extra_bytes;   /* in its op table's struct_size: a newer plugin, or an older if negative */
    size_t workspace_wanted;
    uint32_t understood_minor;
    int32_t priority;
    bool declines_silently;
    bool declines_terms; /* those of low rank */
    bool capturing;
    int failing_prepares;

    atomic_int prepares, runs, copies, codebooks;
    bool saw_dirty_padding;
    kbit_call last_call;
} fake_settings;

#endif
