/* The kernels of the 4-bit and 8-bit codecs. */
#ifndef KBIT_CPU_KERNELS_CODEC_H
#define KBIT_CPU_KERNELS_CODEC_H

#include "backends/cpu/kernels/weight4.h"
#include "common/numerics/code_table.h"

typedef struct {
    void (*quantize4)(uint8_t *codes, float *absmax, const void *src, kbit_dtype dtype,
                      int64_t count, int64_t block_size, const encoder4 *encoder);
    /* With row blocks, each row of the region lies within the next row of the weight. */
    void (*decode4)(void *dst, kbit_dtype dtype, int64_t dst_stride, const cpu_weight4 *weight,
                    const cpu_region *region);
    /* For tiles of WORD_BF16: the same to bf16, but it may flush subnormals, as those tiles do. */
    void (*decode4_for_tiles)(void *dst, int64_t dst_stride, const cpu_weight4 *weight,
                              const cpu_region *region);
    /* Codes one block and returns its absmax. */
    float (*quantize8)(uint8_t *codes, const void *src, kbit_dtype dtype, int64_t count,
                       const code_table *table, code_limits limits);
    void (*decode8)(void *dst, kbit_dtype dtype, const uint8_t *codes, int64_t count,
                    const float *values, float scale);
    /* weight4_scale of `count` blocks that have one factor. It may write SPARE_SCALES more. */
    void (*scales)(float *scales, const cpu_weight4 *weight, weight4_block first, int64_t count);
    /* The same for flat blocks whose scales are bytes, in any table and with any factors. */
    void (*nested_scales)(float *scales, const cpu_weight4 *weight, int64_t first, int64_t count);
    /* weight4_zero of `count` zero points. */
    void (*zeros)(float *zeros, const uint8_t *zero_points, int64_t count);
} cpu_codec_kernels;

#endif
