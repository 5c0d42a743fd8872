/* The kernels that code, decode and rescale int8 values for LLM.int8. */
#ifndef KBIT_CPU_KERNELS_INT8_H
#define KBIT_CPU_KERNELS_INT8_H

#include "backends/cpu/kernels/product.h"

/* A run of values to be coded as int8. Magnitudes from `limit` to infinity are outliers. */
typedef struct {
    const float *x;
    int64_t count;
    uint32_t limit;
} cpu_int8_span;

typedef struct {
    void (*mark_outliers)(uint8_t *outliers, cpu_int8_span span);
    uint32_t (*largest)(cpu_int8_span span);
    void (*largest_by_column)(uint32_t *largest, cpu_int8_span span);
    /* `dropped` is optional, and marks columns that are stored as 0. */
    void (*encode)(int8_t *codes, cpu_int8_span span, float absmax, const uint8_t *dropped);
    void (*encode_by_column)(int8_t *codes, cpu_int8_span span, const float *absmax);
    void (*decode)(float *dst, const int8_t *codes, int64_t count, const float *absmax,
                   kbit_axis axis);
    void (*rescale)(float *dst, const int32_t *product, int64_t count, float x_absmax,
                    const float *w_absmax);
    int32_t (*sum)(const int8_t *codes, int64_t count);
    void (*to_words)(void *dst, int64_t dst_stride, cpu_word word, const int8_t *codes,
                     const cpu_region *region);
} cpu_int8_kernels;

#endif
