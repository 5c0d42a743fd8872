/* Which aarch64 tiers run here, by the hardware capabilities that Linux gives a process. Those hold
 * for every core. This file is built without the extensions. */
#include <asm/hwcap.h>
#include <sys/auxv.h>

#include "backends/cpu/arm/arm.h"
#include "backends/cpu/kernels/portable.h"
#include "backends/cpu/vector/vector.h"

const char *cpu_tier_names[] = {"portable", "neon", "dotprod", "bfdot", NULL};

/* loops.c is not built again: every aarch64 compiler already vectorises it with NEON. */
static void fill_neon(cpu_kernels *kernels) {
    cpu_fill_codec_neon(kernels);
    cpu_fill_neon_codec4(kernels);
    cpu_fill_neon_product(kernels);
    cpu_fill_byte_dots_neon(kernels);
    cpu_fill_zero_points_neon(kernels);
    cpu_fill_strips_neon(kernels);
    cpu_fill_neon_int8(kernels);
}

static const struct {
    unsigned long word, capability;
    void (*fill)(cpu_kernels *kernels);
} additions[] = {
    {AT_HWCAP, HWCAP_ASIMD, fill_neon},
    {AT_HWCAP, HWCAP_ASIMDDP, cpu_fill_dotprod},
    {AT_HWCAP2, HWCAP2_BF16, cpu_fill_bfdot},
};

int cpu_kernels_init(cpu_kernels tiers[CPU_MAX_TIERS]) {
    cpu_fill_portable(tiers);
    int top = 0;
    while (cpu_tier_names[top + 1] && getauxval(additions[top].word) & additions[top].capability) {
        tiers[top + 1] = tiers[top];
        additions[top].fill(&tiers[top + 1]);
        top++;
        tiers[top].tier = cpu_tier_names[top];
    }
    return top + 1;
}
