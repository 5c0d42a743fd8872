#ifndef KBIT_CORE_BUDGET_H
#define KBIT_CORE_BUDGET_H

#include "kbit/context.h"

/* Unified memory also has to hold the rest of the program and of the system. */
enum { UNIFIED_BUDGET_PERCENT = 80, DISCRETE_BUDGET_PERCENT = 90 };

/* A GPU of unknown kind counts as discrete. */
static inline int64_t advised_budget(kbit_device_kind kind, int64_t memory_total) {
    if (kind == KBIT_DEVICE_CPU || memory_total <= 0)
        return -1;
    const int64_t percent =
        kind == KBIT_DEVICE_INTEGRATED_GPU ? UNIFIED_BUDGET_PERCENT : DISCRETE_BUDGET_PERCENT;
    return memory_total / 100 * percent + memory_total % 100 * percent / 100;
}

#endif
