/* Which x86-64 tiers run here. This file is built without their instruction sets. The compiler's
 * feature tests also ask whether the system saves the registers concerned. */
#include <cpuid.h>

#include "backends/cpu/kernels/loops.h"
#include "backends/cpu/kernels/portable.h"
#include "backends/cpu/os/system.h"
#include "backends/cpu/vector/vector.h"
#include "backends/cpu/x86/x86.h"

enum { FEATURES_LEAF = 1, EXTENDED_FEATURES_LEAF = 7, AMX_BF16_TILE_INT8 = 0xd << 22 };

const char *const cpu_tier_names[] = {"portable", "avx2", "avx512", "avx512bf16", "amx", NULL};

typedef struct {
    unsigned eax, ebx, ecx, edx;
} cpuid_leaf;

static cpuid_leaf read_leaf(unsigned number) {
    cpuid_leaf leaf = {0};
    __get_cpuid_count(number, 0, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
    return leaf;
}

static bool add_avx2(cpu_kernels *kernels) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
        !__builtin_cpu_supports("bmi2") || !(read_leaf(FEATURES_LEAF).ecx & bit_F16C))
        return false;
    cpu_fill_loops_avx2(kernels);
    cpu_fill_codec_avx2(kernels);
    cpu_fill_codec4_avx2(kernels);
    cpu_fill_product_avx2(kernels);
    cpu_fill_adam_avx2(kernels);
    cpu_fill_rounded_avx2(kernels);
    cpu_fill_avx2_rounded(kernels);
    cpu_fill_avx2_bf16(kernels);
    return true;
}

static bool add_avx512(cpu_kernels *kernels) {
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
        !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
        return false;
    cpu_fill_loops_avx512(kernels);
    cpu_fill_codec_avx512(kernels);
    cpu_fill_codec4_avx512(kernels);
    cpu_fill_adam_avx512(kernels);
    cpu_fill_rounded_avx512(kernels);
    cpu_fill_product_avx512(kernels);
    if (__builtin_cpu_supports("avx512vnni"))
        cpu_fill_avx512_vnni(kernels);
    return true;
}

static bool add_avx512bf16(cpu_kernels *kernels) {
    if (!__builtin_cpu_supports("avx512bf16"))
        return false;
    cpu_fill_avx512_bf16(kernels);
    return true;
}

static bool add_amx(cpu_kernels *kernels) {
    if ((read_leaf(EXTENDED_FEATURES_LEAF).edx & AMX_BF16_TILE_INT8) != AMX_BF16_TILE_INT8 ||
        !__builtin_cpu_supports("avx512vbmi") || !system_enable_amx())
        return false;
    cpu_fill_avx512_gather(kernels);
    cpu_fill_amx(kernels);
    cpu_fill_amx_dots(kernels);
    return true;
}

int cpu_kernels_init(cpu_kernels tiers[CPU_MAX_TIERS]) {
    static bool (*const add_tier[CPU_MAX_TIERS])(cpu_kernels *) = {NULL, add_avx2, add_avx512,
                                                                   add_avx512bf16, add_amx};
    cpu_fill_portable(&tiers[0]);
    int count = 1;
    for (; count < CPU_MAX_TIERS; count++) {
        tiers[count] = tiers[count - 1];
        tiers[count].tier = cpu_tier_names[count];
        if (!add_tier[count](&tiers[count]))
            break;
    }
    return count;
}
