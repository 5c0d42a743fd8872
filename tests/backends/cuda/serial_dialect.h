/* Runs kernels that share nothing but their code values on the host, one thread after another. */
#ifndef KBIT_TESTS_CUDA_SERIAL_DIALECT_H
#define KBIT_TESTS_CUDA_SERIAL_DIALECT_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "check/numbers.h"

typedef struct {
    uint32_t x, y, z, w;
} u32x4;

static _Thread_local struct { uint32_t thread, group, groups; } serial;

#define KB_FN static inline __attribute__((unused))
#define KB_GLOBAL
#define KB_LOCAL
#define KB_SHARED static _Thread_local
#define KB_UNROLL
#define KB_NO_UNROLL
#define KB_KERNEL(name, params_type, resident)                                                     \
    static void body_of_##name(params_type p);                                                     \
    static void kbit_##name(const void *params) {                                                  \
        body_of_##name(*(const params_type *)params);                                              \
    }                                                                                              \
    static void body_of_##name(const params_type p)

#define thread_id() serial.thread
#define group_id() serial.group
#define group_count() serial.groups
#define group_barrier() (void)0
#define wait_for_inputs() (void)0
#define f32_fma fmaf
#define f32_sqrt sqrtf

KB_FN uint32_t f32_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

KB_FN float f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

KB_FN float f16_to_f32(uint16_t half) {
    return (float)element_load(ELEMENT_F16, &half);
}

KB_FN uint32_t pack_pair(element_type type, float low, float high) {
    uint16_t pair[2];
    element_store(type, &pair[0], low);
    element_store(type, &pair[1], high);
    return pair[0] | (uint32_t)pair[1] << 16;
}

#define pack_f16(low, high) pack_pair(ELEMENT_F16, low, high)
#define pack_bf16(low, high) pack_pair(ELEMENT_BF16, low, high)

#endif
