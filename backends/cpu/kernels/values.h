/* Sizes, and runs of floating-point values in any of the three types. */
#ifndef KBIT_CPU_KERNELS_VALUES_H
#define KBIT_CPU_KERNELS_VALUES_H

#include "common/numerics/scalar.h"
#include "kbit/plugin.h"

#define CPU_INLINE static inline __attribute__((always_inline))

enum { CACHE_LINE = 64, MAX_LANES = 16 };

CPU_INLINE int64_t min64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

CPU_INLINE int64_t max64(int64_t a, int64_t b) {
    return a > b ? a : b;
}

CPU_INLINE int64_t ceil_div(int64_t value, int64_t divisor) {
    return value / divisor + (value % divisor != 0);
}

CPU_INLINE int64_t round_up(int64_t value, int64_t multiple) {
    return ceil_div(value, multiple) * multiple;
}

CPU_INLINE int64_t dtype_bytes(kbit_dtype dtype) {
    return dtype == KBIT_F32 ? 4 : 2;
}

CPU_INLINE const void *input_at(const void *values, kbit_dtype dtype, int64_t index) {
    return (const char *)values + index * dtype_bytes(dtype);
}

CPU_INLINE void *output_at(void *values, kbit_dtype dtype, int64_t index) {
    return (char *)values + index * dtype_bytes(dtype);
}

CPU_INLINE float load_value(const void *src, kbit_dtype dtype, int64_t index) {
    if (dtype == KBIT_F32)
        return ((const float *)src)[index];
    const uint16_t bits = ((const uint16_t *)src)[index];
    return dtype == KBIT_BF16 ? bf16_to_f32(bits) : f16_to_f32(bits);
}

/* Into the second-level cache. The address may lie outside every buffer. */
CPU_INLINE void prefetch_at(const void *base, int64_t bytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not leave its object
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)bytes), 0, 2);
}

/* A rectangle of a flattened tensor, in values. */
typedef struct {
    int64_t first, stride, rows, columns;
    /* One of the same size, from first + ahead, is prefetched meanwhile. */
    int64_t ahead, ahead_stride;
} cpu_region;

typedef struct {
    void (*widen)(float *dst, const void *src, kbit_dtype dtype, int64_t count);
    void (*narrow)(void *dst, kbit_dtype dtype, const float *src, int64_t count);
    /* Of 32-bit words: src is [rows][columns]. */
    void (*transpose)(void *dst, int64_t dst_stride, const void *src, int64_t src_stride,
                      int64_t rows, int64_t columns);
} cpu_value_kernels;

#endif
