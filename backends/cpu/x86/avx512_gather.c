/* 8-bit decoding for processors whose gathers are cheaper than eight permutations. */
#include "backends/cpu/portable.h"
#include "backends/cpu/x86/avx512.h"
#include "backends/cpu/x86/x86.h"

static void decode8(void *dst, kbit_dtype dtype, const uint8_t *codes, int64_t count,
                    const float *values, float scale) {
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES)
        v_store(dst, dtype, at, gather_lanes(values, widen_codes(codes + at)) * scale);
    if (at < count)
        portable_decode8(output_at(dst, dtype, at), dtype, codes + at, count - at, values, scale);
}

void cpu_fill_avx512_gather(cpu_kernels *kernels) {
    kernels->decode8 = decode8;
}
