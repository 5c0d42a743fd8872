/* The tiers of an architecture that has no vector kernels. */
#include "backends/cpu/kernels/portable.h"

const char *cpu_tier_names[] = {"portable", NULL};

int cpu_kernels_init(cpu_kernels tiers[CPU_MAX_TIERS]) {
    cpu_fill_portable(&tiers[0]);
    return 1;
}
