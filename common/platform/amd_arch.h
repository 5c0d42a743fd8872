#ifndef KBIT_COMMON_AMD_ARCH_H
#define KBIT_COMMON_AMD_ARCH_H

#include <stdbool.h>
#include <string.h>

/* Whether a name such as "gfx1151" or "gfx90c:xnack-" is that of an APU. */
static inline bool amd_arch_is_unified(const char *arch) {
    static const char *const unified_chips[] = {
        "gfx801",  "gfx902",  "gfx909",  "gfx90c",  "gfx1013", "gfx1033", "gfx1035",
        "gfx1036", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153", NULL,
    };
    const size_t length = strcspn(arch, ":");
    for (const char *const *chip = unified_chips; *chip; chip++)
        if (strlen(*chip) == length && strncmp(*chip, arch, length) == 0)
            return true;
    return false;
}

#endif
