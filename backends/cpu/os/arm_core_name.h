/* On Arm, /proc/cpuinfo has no model name, only the numbers of a core's maker and design. */
#ifndef KBIT_CPU_ARM_CORE_NAME_H
#define KBIT_CPU_ARM_CORE_NAME_H

#include <stdio.h>

static inline void arm_core_name(long implementer, long part, char *name, size_t size) {
    enum { ARM_LIMITED = 0x41 };
    static const struct {
        long part;
        const char *name;
    } designs[] = {
        {0xd03, "Cortex-A53"},  {0xd05, "Cortex-A55"},  {0xd07, "Cortex-A57"},
        {0xd08, "Cortex-A72"},  {0xd0b, "Cortex-A76"},  {0xd0c, "Neoverse N1"},
        {0xd40, "Neoverse V1"}, {0xd41, "Cortex-A78"},  {0xd42, "Cortex-A78AE"},
        {0xd49, "Neoverse N2"}, {0xd4f, "Neoverse V2"}, {0xd84, "Neoverse V3"},
    };
    snprintf(name, size, "Arm core 0x%03lx of implementer 0x%02lx", part, implementer);
    for (size_t i = 0; implementer == ARM_LIMITED && i < sizeof designs / sizeof *designs; i++)
        if (designs[i].part == part)
            snprintf(name, size, "Arm %s", designs[i].name);
}

#endif
