/* The dialect on AMD GPUs, from clang's builtins alone, so that no device library is needed. */
#ifndef KBIT_GPU_DIALECT_AMD_H
#define KBIT_GPU_DIALECT_AMD_H

/* Before version 21, clang copies all of `p` to each lane's scratch memory to index it. */
#ifdef __AMDGCN__
#define KB_PARAMS ((const __typeof__((void)0, p) *)(uint64_t)__builtin_amdgcn_kernarg_segment_ptr())
#endif

KB_FN uint32_t thread_id(void) {
    return __builtin_amdgcn_workitem_id_x();
}

KB_FN uint32_t group_id(void) {
    return __builtin_amdgcn_workgroup_id_x();
}

/* params.h, which defines GPU_GROUP, comes after this file. */
#define group_count() (__builtin_amdgcn_grid_size_x() / GPU_GROUP)

KB_FN void group_barrier(void) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

KB_FN void wait_for_inputs(void) {}

/* The hardware takes the lane's number modulo the size of the wave. */
KB_FN uint32_t shuffle_xor(uint32_t value, uint32_t mask) {
    return (uint32_t)__builtin_amdgcn_ds_bpermute((int)((thread_id() ^ mask) * 4), (int)value);
}

KB_FN uint32_t f32_bits(float value) {
    return __builtin_astype(value, uint32_t);
}

KB_FN float f32_from_bits(uint32_t bits) {
    return __builtin_astype(bits, float);
}

KB_FN float f32_sqrt(float value) {
    return __builtin_sqrtf(value);
}

KB_FN float f32_fma(float a, float b, float c) {
    return __builtin_fmaf(a, b, c);
}

KB_FN float f16_to_f32(uint16_t bits) {
    return (float)__builtin_astype(bits, half);
}

/* The empty asm keeps the compiler from fusing a multiply into the conversion, which would round
 * once where every other backend rounds twice. */
KB_FN uint32_t round_to_f16(float value) {
    __asm__("" : "+v"(value));
    return __builtin_astype((half)value, uint16_t);
}

KB_FN uint32_t pack_f16(float low, float high) {
    return round_to_f16(low) | round_to_f16(high) << 16;
}

/* The result is the high half. */
KB_FN uint32_t round_to_bf16(float value) {
    const uint32_t bits = f32_bits(value);
    return value != value ? bits | 0x400000U : bits + 0x7fffU + (bits >> 16 & 1U);
}

KB_FN uint32_t pack_bf16(float low, float high) {
    return round_to_bf16(low) >> 16 | (round_to_bf16(high) & 0xffff0000U);
}

KB_FN int32_t dot4(uint32_t a, uint32_t b, int32_t sum) {
#if __has_builtin(__builtin_amdgcn_sudot4)
    return __builtin_amdgcn_sudot4(true, (int)a, true, (int)b, sum, false);
#elif __has_builtin(__builtin_amdgcn_sdot4)
    return __builtin_amdgcn_sdot4((int)a, (int)b, sum, false);
#else
    for (int shift = 0; shift < 32; shift += 8)
        sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return sum;
#endif
}

#endif
