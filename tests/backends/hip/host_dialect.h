/* Lets clang compile the kernels, with dialect_amd.h and isa.h as they ship, for this CPU: AMD's
 * builtins become functions that do what its instruction set manuals say. */
#ifndef KBIT_TESTS_HIP_HOST_DIALECT_H
#define KBIT_TESTS_HIP_HOST_DIALECT_H

#include <stdbool.h>
#include <stddef.h>

#include "tests/backends/hip/fibers.h"

typedef _Float16 half;
typedef uint32_t u32x4 __attribute__((ext_vector_type(4)));

#define KB_FN static inline
#define KB_GLOBAL
#define KB_LOCAL
#define KB_SHARED static __attribute__((aligned(16)))
#define KB_KERNEL(name, params_type, resident)                                                     \
    static void body_of_##name(params_type p);                                                     \
    const size_t kbit_##name##_argument_bytes = sizeof(params_type);                               \
    void kbit_##name(const void *params) {                                                         \
        body_of_##name(*(const params_type *)params);                                              \
    }                                                                                              \
    static void body_of_##name(const params_type p)

/* Without the comma, clang reads `vector.hi` from the start of the vector. */
#define __builtin_astype(value, type) __builtin_bit_cast(type, ((void)0, value))
#define __builtin_amdgcn_workitem_id_x() fiber.thread
#define __builtin_amdgcn_workgroup_id_x() fiber.group
#define __builtin_amdgcn_grid_size_x() (fiber.groups * FIBERS_PER_GROUP)
#define __builtin_amdgcn_fence(order, scope) (void)0
#define __builtin_amdgcn_s_barrier fibers_barrier
#define __builtin_amdgcn_readfirstlane(value) (value)
#define __builtin_amdgcn_ds_bpermute read_lane
#define __builtin_amdgcn_perm permute_bytes

KB_FN uint32_t own_lane(void) {
    return fiber.thread & (fiber.wave_size - 1);
}

KB_FN int read_lane(int address, int value) {
    fiber.slots[own_lane()].word = (uint32_t)value;
    return (int)wave_exchange()[(uint32_t)address / 4 & (fiber.wave_size - 1)].word;
}

KB_FN uint32_t permute_bytes(uint32_t high, uint32_t low, uint32_t selectors) {
    const uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t result = 0;
    for (int shift = 0; shift < 32; shift += 8)
        result |= (uint32_t)(uint8_t)(bytes >> 8 * (selectors >> shift & 7U)) << shift;
    return result;
}

/* A matrix instruction. The lanes l, l + 16, ... of the first PIECES sets hold row l of each
 * operand; sum i of lane l is in column l % 16 and row SUM_ROW. */
#if defined(__GFX11__)
#define PIECES 1
#define SUM_ROW(lane, i) (2 * (i) + (lane) / 16)
#elif defined(__GFX12__)
#define PIECES 2
#define SUM_ROW(lane, i) ((i) + (lane) / 16 * 8)
#else
#define PIECES 4
#define SUM_ROW(lane, i) ((i) + (lane) / 16 * 4)
#endif

#define LANES_OF(element, value)                                                                   \
    element __attribute__((ext_vector_type(sizeof(value) / sizeof(element))))
#define FLOATS_OF(element, value)                                                                  \
    float __attribute__((ext_vector_type(sizeof(value) / sizeof(element))))
#define WIDEN(element, value)                                                                      \
    __builtin_convertvector(__builtin_bit_cast(LANES_OF(element, value), value),                   \
                            FLOATS_OF(element, value))

#define MATRIX_INSTRUCTION(element, left, right, addend)                                           \
    ({                                                                                             \
        __auto_type result = (addend);                                                             \
        const __auto_type own_a = WIDEN(element, left);                                            \
        const __auto_type own_b = WIDEN(element, right);                                           \
        float products[sizeof result / 4];                                                         \
        multiply_across_wave((const float *)&own_a, (const float *)&own_b, sizeof own_a / 4,       \
                             products, sizeof result / 4);                                         \
        for (size_t sum = 0; sum < sizeof result / 4; sum++)                                       \
            result[sum] += (__typeof__(result[0]))products[sum];                                   \
        result;                                                                                    \
    })

KB_FN __attribute__((always_inline)) void
multiply_across_wave(const float *a, const float *b, size_t length, float *products, size_t count) {
#pragma clang fp reassociate(on) contract(fast)
    const uint32_t lane = own_lane();
    __builtin_memcpy(fiber.slots[lane].floats, a, length * sizeof *a);
    __builtin_memcpy(fiber.slots[lane].floats + length, b, length * sizeof *b);
    const lane_slot *lanes = wave_exchange();
    for (size_t i = 0; i < count; i++) {
        float sum = 0;
        for (size_t k = 0; k < PIECES * length; k++)
            sum += lanes[k / length * 16 + SUM_ROW(lane, i)].floats[k % length] *
                   lanes[k / length * 16 + lane % 16].floats[length + k % length];
        products[i] = sum;
    }
}

#define F16_PRODUCT(a, b, sums, ...) MATRIX_INSTRUCTION(half, a, b, sums)
#define BF16_PRODUCT(a, b, sums, ...) MATRIX_INSTRUCTION(__bf16, a, b, sums)
#define INT8_PRODUCT(a, b, sums, ...) MATRIX_INSTRUCTION(int8_t, a, b, sums)
#define SIGNED_INT8_PRODUCT(a_is_signed, a, b_is_signed, b, sums, clamp) INT8_PRODUCT(a, b, sums, 0)

#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 F16_PRODUCT
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 BF16_PRODUCT
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32 SIGNED_INT8_PRODUCT
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 F16_PRODUCT
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 BF16_PRODUCT
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12 SIGNED_INT8_PRODUCT
#define __builtin_amdgcn_mfma_f32_16x16x16f16 F16_PRODUCT
#define __builtin_amdgcn_mfma_f32_16x16x32_f16 F16_PRODUCT
#define __builtin_amdgcn_mfma_f32_16x16x8bf16 BF16_PRODUCT
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k BF16_PRODUCT
#define __builtin_amdgcn_mfma_f32_16x16x32_bf16 BF16_PRODUCT
#define __builtin_amdgcn_mfma_i32_16x16x16i8 INT8_PRODUCT
#define __builtin_amdgcn_mfma_i32_16x16x32_i8 INT8_PRODUCT
#define __builtin_amdgcn_mfma_i32_16x16x64_i8 INT8_PRODUCT

#include "backends/gpu/dialect_amd.h"

#endif
