/* 8-bit decoding for processors whose gathers are cheaper than eight permutations. */
#include "backends/cpu/kernels/portable.h"
#include "backends/cpu/vector/codec.h"
#include "backends/cpu/x86/x86.h"

static void decode8(void *dst, kbit_dtype dtype, const uint8_t *codes, int64_t count,
                    const float *values, float scale) {
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES)
        v_store(dst, dtype, at, v_gather8(values, codes + at) * scale);
    if (at < count)
        portable_decode8(output_at(dst, dtype, at), dtype, codes + at, count - at, values, scale);
}

static void nested_scales(float *scales, const cpu_weight4 *weight, int64_t first, int64_t count) {
    decode_nested_scales(v_gather8, scales, weight, first, count);
}

void cpu_fill_avx512_gather(cpu_kernels *kernels) {
    kernels->codec.nested_scales = nested_scales;
    kernels->codec.decode8 = decode8;
}
