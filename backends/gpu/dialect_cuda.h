#ifndef KBIT_GPU_DIALECT_CUDA_H
#define KBIT_GPU_DIALECT_CUDA_H

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

#define KB_FN static __device__ __forceinline__
#define KB_GLOBAL
#define KB_LOCAL
#define KB_SHARED __shared__ __align__(16)
/* `resident` groups should fit one multiprocessor, which bounds the registers. */
#define KB_KERNEL(name, params_type, resident)                                                     \
    extern "C" __global__ void __launch_bounds__(GPU_GROUP, resident)                              \
        kbit_##name(const __grid_constant__ params_type p)

typedef uint4 u32x4;

/* One instruction, where nvcc would make two of a shift and a mask. */
#define KB_BYTE(word, i) __byte_perm(word, 0, 0x4440 + (i))

KB_FN uint32_t thread_id(void) {
    return threadIdx.x;
}

KB_FN uint32_t group_id(void) {
    return blockIdx.x;
}

KB_FN uint32_t group_count(void) {
    return gridDim.x;
}

KB_FN void group_barrier(void) {
    __syncthreads();
}

/* From Hopper on a kernel starts while the one before it drains. Until this call it may touch only
 * its parameters and codebooks. */
KB_FN void wait_for_earlier_kernel(void) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* Only after that wait, so that no more than two kernels overlap. */
KB_FN void let_next_kernel_start(void) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

KB_FN void wait_for_inputs(void) {
    wait_for_earlier_kernel();
    let_next_kernel_start();
}

KB_FN uint32_t shuffle_xor(uint32_t value, uint32_t mask) {
    return __shfl_xor_sync(0xffffffffU, value, mask);
}

KB_FN uint32_t f32_bits(float value) {
    return __float_as_uint(value);
}

KB_FN float f32_from_bits(uint32_t bits) {
    return __uint_as_float(bits);
}

KB_FN float f32_sqrt(float value) {
    return __fsqrt_rn(value);
}

KB_FN float f32_fma(float a, float b, float c) {
    return __fmaf_rn(a, b, c);
}

/* The usual root and quotient test their operands and branch, which doubles their cost. */
#define KB_ORDINARY_IS_FASTER 1
#define KB_WHOLE_WAVE(condition) __all_sync(0xffffffffU, condition)
#define KB_ALIGNED(address) ((uint8_t *)__builtin_assume_aligned(address, 16))

KB_FN float ordinary_sqrt(float value) {
    float inverse; /* of a value that is not zero; the sum changes no other */
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(value + 0x1p-126F));
    const float root = value * inverse;
    return f32_fma(f32_fma(-root, root, value), 0.5F * inverse, root);
}

KB_FN float ordinary_divide(float top, float bottom) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(bottom));
    inverse = f32_fma(inverse, f32_fma(-bottom, inverse, 1.0F), inverse);
    const float quotient = top * inverse;
    return f32_fma(-inverse, f32_fma(bottom, quotient, -top), quotient);
}

KB_FN float f16_to_f32(uint16_t half) {
    return __half2float(__ushort_as_half(half));
}

/* These two put `low` in the low half. */
KB_FN uint32_t pack_f16(float low, float high) {
    const __half2 pair = __floats2half2_rn(low, high);
    return *(const uint32_t *)&pair;
}

KB_FN uint32_t pack_bf16(float low, float high) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return *(const uint32_t *)&pair;
}

/* Adds the products of four signed bytes. */
KB_FN int32_t dot4(uint32_t a, uint32_t b, int32_t sum) {
    return __dp4a((int)a, (int)b, sum);
}

#endif
