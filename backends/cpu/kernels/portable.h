/* The portable tier. Vector kernels leave their ragged ends to these functions. */
#ifndef KBIT_CPU_PORTABLE_H
#define KBIT_CPU_PORTABLE_H

#include "backends/cpu/kernels/kernels.h"

void cpu_fill_portable(cpu_kernels *kernels);

void portable_widen(float *dst, const void *src, kbit_dtype dtype, int64_t count);
void portable_narrow(void *dst, kbit_dtype dtype, const float *src, int64_t count);
void portable_transpose(void *dst, int64_t dst_stride, const void *src, int64_t src_stride,
                        int64_t rows, int64_t columns);
uint32_t portable_largest(const void *src, kbit_dtype dtype, int64_t count);
void portable_quantize4(uint8_t *codes, float *absmax, const void *src, kbit_dtype dtype,
                        int64_t count, int64_t block_size, const encoder4 *encoder);
void portable_decode4_run(void *dst, kbit_dtype dtype, const cpu_weight4 *weight, int64_t first,
                          int64_t count);
void portable_decode4(void *dst, kbit_dtype dtype, int64_t dst_stride, const cpu_weight4 *weight,
                      const cpu_region *region);
void portable_scales(float *scales, const cpu_weight4 *weight, weight4_block first, int64_t count);
void portable_zeros(float *zeros, const uint8_t *zero_points, int64_t count);
void portable_encode8(uint8_t *codes, const void *src, kbit_dtype dtype, int64_t count,
                      const code_table *table, code_limits limits, float absmax);
void portable_decode8(void *dst, kbit_dtype dtype, const uint8_t *codes, int64_t count,
                      const float *values, float scale);

#endif
