/* Which x86-64 tiers run here. This file is built without their instruction sets. The compiler's
 * feature tests also ask whether the system saves the registers concerned. */
#include <cpuid.h>

#include "backends/cpu/kernels/loops.h"
#include "backends/cpu/kernels/portable.h"
#include "backends/cpu/os/system.h"
#include "backends/cpu/vector/vector.h"
#include "backends/cpu/x86/x86.h"

enum {
    FEATURES_LEAF = 1,
    EXTENDED_FEATURES_LEAF = 7,
    AMX_BF16_TILE_INT8 = 0xd << 22,
    AVX_VNNI = 1 << 4, /* in subleaf 1 */
};

typedef struct {
    unsigned eax, ebx, ecx, edx;
} cpuid_leaf;

static cpuid_leaf read_leaf(unsigned number, unsigned subleaf) {
    cpuid_leaf leaf = {0};
    __get_cpuid_count(number, subleaf, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
    return leaf;
}

static bool add_avx2(cpu_kernels *kernels) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
        !__builtin_cpu_supports("bmi2") || !(read_leaf(FEATURES_LEAF, 0).ecx & bit_F16C))
        return false;
    cpu_fill_loops_avx2(kernels);
    cpu_fill_codec_avx2(kernels);
    cpu_fill_codec4_avx2(kernels);
    cpu_fill_product_avx2(kernels);
    cpu_fill_avx2_bytes(kernels);
    cpu_fill_zero_points_avx2(kernels);
    cpu_fill_strips_avx2(kernels);
    cpu_fill_adam_avx2(kernels);
    cpu_fill_rounded_avx2(kernels);
    cpu_fill_avx2_rounded(kernels);
    cpu_fill_fixed_avx2(kernels);
    return true;
}

/* It needs no registers beyond AVX2's. */
static bool has_avx_vnni(void) {
    return read_leaf(EXTENDED_FEATURES_LEAF, 0).eax >= 1 &&
           read_leaf(EXTENDED_FEATURES_LEAF, 1).eax & AVX_VNNI;
}

static bool add_avxvnni(cpu_kernels *kernels) {
    cpu_fill_fixed_avxvnni(kernels);
    cpu_fill_vnni_avxvnni(kernels);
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
    cpu_fill_byte_dots_avx512(kernels);
    cpu_fill_zero_points_avx512(kernels);
    cpu_fill_strips_avx512(kernels);
    cpu_fill_fixed_avx512(kernels);
    if (__builtin_cpu_supports("avx512vnni")) {
        cpu_fill_fixed_avx512vnni(kernels);
        cpu_fill_vnni_avx512vnni(kernels);
    }
    return true;
}

static bool has_amx(void) {
    return (read_leaf(EXTENDED_FEATURES_LEAF, 0).edx & AMX_BF16_TILE_INT8) == AMX_BF16_TILE_INT8 &&
           __builtin_cpu_supports("avx512vbmi") && system_enable_amx();
}

/* Intel's vdpbf16ps is slower than multiply-adds in f32, so there this tier is only a step to AMX.
 */
static bool add_avx512bf16(cpu_kernels *kernels) {
    if (!__builtin_cpu_supports("avx512bf16") || (__builtin_cpu_is("intel") && !has_amx()))
        return false;
    cpu_fill_avx512_bf16(kernels);
    return true;
}

static bool add_amx(cpu_kernels *kernels) {
    if (!has_amx())
        return false;
    cpu_fill_avx512_gather(kernels);
    cpu_fill_amx(kernels);
    cpu_fill_amx_dots(kernels);
    return true;
}

static const struct {
    const char *name;
    bool (*add)(cpu_kernels *kernels);
} ladder[CPU_MAX_TIERS] = {
    {"portable", NULL},
    {"avx2", add_avx2},
    {"avxvnni", add_avxvnni},
    {"avx512", add_avx512},
    {"avx512bf16", add_avx512bf16},
    {"amx", add_amx},
};

const char *cpu_tier_names[CPU_MAX_TIERS + 1];
static bool (*additions[CPU_MAX_TIERS])(cpu_kernels *kernels);

/* Each tier in the list needs those before it, and many processors have AVX-512 without AVX-VNNI.
 */
__attribute__((constructor)) static void list_tiers(void) {
    for (int i = 0, count = 0; i < CPU_MAX_TIERS; i++) {
        if (ladder[i].add == add_avxvnni && !has_avx_vnni())
            continue;
        cpu_tier_names[count] = ladder[i].name;
        additions[count++] = ladder[i].add;
    }
}

int cpu_kernels_init(cpu_kernels tiers[CPU_MAX_TIERS]) {
    cpu_fill_portable(&tiers[0]);
    int count = 1;
    for (; cpu_tier_names[count]; count++) {
        tiers[count] = tiers[count - 1];
        tiers[count].tier = cpu_tier_names[count];
        if (!additions[count](&tiers[count]))
            break;
    }
    return count;
}
