/* The kernels in plain C, straight from the rules in common/. */
#include "backends/cpu/kernels/portable.h"

#include "backends/cpu/kernels/loops.h"

enum { TILE_ROWS = 4, TILE_LANES = 8 };

CPU_INLINE void store_value(void *dst, kbit_dtype dtype, int64_t index, float value) {
    if (dtype == KBIT_F32)
        ((float *)dst)[index] = value;
    else
        ((uint16_t *)dst)[index] = dtype == KBIT_BF16 ? f32_to_bf16(value) : f32_to_f16(value);
}

void portable_widen(float *dst, const void *src, kbit_dtype dtype, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        dst[i] = load_value(src, dtype, i);
}

void portable_narrow(void *dst, kbit_dtype dtype, const float *src, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        store_value(dst, dtype, i, src[i]);
}

void portable_transpose(void *dst, int64_t dst_stride, const void *src, int64_t src_stride,
                        int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            memcpy(output_at(dst, KBIT_F32, column * dst_stride + row),
                   input_at(src, KBIT_F32, row * src_stride + column), sizeof(uint32_t));
}

uint32_t portable_largest(const void *src, kbit_dtype dtype, int64_t count) {
    uint32_t largest = 0;
    for (int64_t i = 0; i < count; i++) {
        const uint32_t magnitude = f32_magnitude_bits(load_value(src, dtype, i));
        largest = magnitude > largest ? magnitude : largest;
    }
    return largest;
}

/* Of 2 * first_step - 1 rising thresholds. */
CPU_INLINE uint32_t thresholds_exceeded(const float *thresholds, uint32_t first_step, float value) {
    uint32_t rank = 0;
    for (uint32_t step = first_step; step; step /= 2)
        rank += step * (value > thresholds[rank + step - 1]);
    return rank;
}

CPU_INLINE uint32_t code4_of(const encoder4 *encoder, float value) {
    if (!encoder->has_sign_bit)
        return thresholds_exceeded(encoder->thresholds, CODES4 / 2, value);
    const uint32_t rank = thresholds_exceeded(encoder->thresholds, CODES4 / 4, fabsf(value));
    return (encoder->codes_by_rank >> 4 * rank & 0xfU) + (value < 0.0F ? CODE4_SIGN : 0);
}

void portable_quantize4(uint8_t *codes, float *absmax, const void *src, kbit_dtype dtype,
                        int64_t count, int64_t block_size, const encoder4 *encoder) {
    for (int64_t first = 0; first < count; first += block_size) {
        const int64_t end = min64(first + block_size, count);
        const float largest =
            absmax_from_bits(portable_largest(input_at(src, dtype, first), dtype, end - first));
        const block_scaling scaling = block_scaling_for(largest, 1.0F);
        const int64_t coded_end = f32_is_finite(largest) ? end : first;
        *absmax++ = largest;
        for (int64_t pair = first; pair < end; pair += 2) {
            uint32_t byte = 0;
            for (int64_t i = pair; i < pair + 2; i++) {
                const float value = i < coded_end ? load_value(src, dtype, i) : 0.0F;
                byte = byte << 4 | code4_of(encoder, block_normalize(scaling, value));
            }
            *codes++ = (uint8_t)byte;
        }
    }
}

/* Copies table entries of `size` bytes for values [first, end) of the codes. */
CPU_INLINE void look_up4(char *dst, const char *table, size_t size, const cpu_weight4 *weight,
                         int64_t first, int64_t end) {
    const uint8_t *codes = weight->codes;
    const int even_shift = weight->traits & TRAIT_LOW_NIBBLE_FIRST ? 0 : 4;
    const int odd_shift = 4 - even_shift;
    if (first & 1) {
        memcpy(dst, table + size * (codes[first++ / 2] >> odd_shift & 0xfU), size);
        dst += size;
    }
    for (int64_t byte = first / 2; byte < end / 2; byte++, dst += 2 * size) {
        const uint32_t pair = codes[byte];
        memcpy(dst, table + size * (pair >> even_shift & 0xfU), size);
        memcpy(dst + size, table + size * (pair >> odd_shift & 0xfU), size);
    }
    if (end & 1)
        memcpy(dst, table + size * (codes[end / 2] >> even_shift & 0xfU), size);
}

static void decode_nibbles(void *dst, kbit_dtype dtype, const cpu_weight4 *weight, int64_t first,
                           int64_t count, float zero, float scale) {
    float scaled[CODES4];
    for (int code = 0; code < CODES4; code++)
        scaled[code] = (weight->values[code] - zero) * scale;
    if (dtype == KBIT_F32) {
        look_up4(dst, (const char *)scaled, sizeof *scaled, weight, first, first + count);
    } else {
        uint16_t rounded[CODES4];
        portable_narrow(rounded, dtype, scaled, CODES4);
        look_up4(dst, (const char *)rounded, sizeof *rounded, weight, first, first + count);
    }
}

void portable_decode4_run(void *dst, kbit_dtype dtype, const cpu_weight4 *weight, int64_t first,
                          int64_t count) {
    for (int64_t at = 0; at < count;) {
        const weight4_block block = weight4_block_of(weight, first + at);
        const int64_t run = min64(block.left, count - at);
        const float scale = weight4_scale(weight, block);
        void *out = output_at(dst, dtype, at);
        if (weight->traits & TRAITS_OF_BYTE_CODES)
            portable_decode8(out, dtype, weight->codes + first + at, run, weight->values, scale);
        else
            decode_nibbles(out, dtype, weight, first + at, run, weight4_zero(weight, block.number),
                           scale);
        at += run;
    }
}

void portable_decode4(void *dst, kbit_dtype dtype, int64_t dst_stride, const cpu_weight4 *weight,
                      const cpu_region *region) {
    for (int64_t row = 0; row < region->rows; row++)
        portable_decode4_run(output_at(dst, dtype, row * dst_stride), dtype, weight,
                             region->first + row * region->stride, region->columns);
}

void portable_encode8(uint8_t *codes, const void *src, kbit_dtype dtype, int64_t count,
                      const code_table *table, code_limits limits, float absmax) {
    const code_search search = table->search;
    if (!f32_is_finite(absmax)) {
        memset(codes, (int)search.zero_code, (size_t)count);
        return;
    }
    const block_scaling scaling = block_scaling_for(absmax, 1.0F);
    for (int64_t i = 0; i < count; i++) {
        const float value = load_value(src, dtype, i);
        const float normal = block_normalize(scaling, value);
        const uint32_t code = search.bucket_count ? code_by_bucket(search, table->buckets, normal)
                                                  : code_by_bisection(table->thresholds, normal);
        const uint32_t lowered = keep_negative(code, value, limits.last_negative);
        codes[i] = (uint8_t)keep_positive(lowered, value, limits.first_positive);
    }
}

static float quantize8(uint8_t *codes, const void *src, kbit_dtype dtype, int64_t count,
                       const code_table *table, code_limits limits) {
    const float largest = absmax_from_bits(portable_largest(src, dtype, count));
    const float absmax = absmax_unless_idle(largest, limits.idle);
    portable_encode8(codes, src, dtype, count, table, limits, absmax);
    return absmax;
}

void portable_decode8(void *dst, kbit_dtype dtype, const uint8_t *codes, int64_t count,
                      const float *values, float scale) {
    for (int64_t i = 0; i < count; i++)
        store_value(dst, dtype, i, values[codes[i]] * scale);
}

/* `type` is that of the sums, and `value_type` that of the values in a word. */
#define DEFINE_TILE(name, type, value_type)                                                        \
    static void name(const cpu_tile *tile) {                                                       \
        enum { PER_WORD = sizeof(uint32_t) / sizeof(value_type) };                                 \
        for (int64_t vector = 0; vector < tile->vectors; vector++) {                               \
            const uint32_t *activations = tile->activations + vector * PANEL_WORDS * TILE_LANES;   \
            type sums[TILE_ROWS][TILE_LANES] = {{0}};                                              \
            for (int64_t word = 0; word < tile->words; word++) {                                   \
                value_type x[TILE_LANES][PER_WORD];                                                \
                memcpy(x, activations + word * TILE_LANES, sizeof x);                              \
                for (int64_t row = 0; row < TILE_ROWS; row++) {                                    \
                    value_type w[PER_WORD];                                                        \
                    memcpy(w, tile->weights + row * PANEL_STRIDE + word, sizeof w);                \
                    _Pragma("omp simd") for (int lane = 0; lane < TILE_LANES;                      \
                                             lane++) for (int i = 0; i < PER_WORD; i++)            \
                        sums[row][lane] += w[i] * x[lane][i];                                      \
                }                                                                                  \
            }                                                                                      \
            __typeof__(type) *out = (type *)tile->sums + vector * tile->sums_stride;               \
            for (int row = 0; row < TILE_ROWS; row++)                                              \
                for (int lane = 0; lane < TILE_LANES; lane++, out++)                               \
                    *out = sums[row][lane] + (tile->accumulate ? *out : 0);                        \
        }                                                                                          \
    }

DEFINE_TILE(multiply_f32, float, float)
DEFINE_TILE(multiply_i16, uint32_t, int16_t)

static cpu_tile_kernel tile_kernel(cpu_word word, void (*multiply)(const cpu_tile *)) {
    return (cpu_tile_kernel){.name = "portable-tiles",
                             .word = word,
                             .rows = TILE_ROWS,
                             .lanes = TILE_LANES,
                             .word_step = 1,
                             .multiply = multiply};
}

void portable_scales(float *scales, const cpu_weight4 *weight, weight4_block first, int64_t count) {
    for (int64_t i = 0; i < count; i++, first.number++)
        scales[i] = weight4_scale(weight, first);
}

void portable_zeros(float *zeros, const uint8_t *zero_points, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        zeros[i] = (float)(zero_points[i] - INT4_ZERO);
}

static void nested_scales(float *scales, const cpu_weight4 *weight, int64_t first, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        scales[i] = weight4_flat_scale(weight, first + i);
}

void cpu_fill_portable(cpu_kernels *kernels) {
    *kernels = (cpu_kernels){
        .tier = "portable",
        .values.widen = portable_widen,
        .values.narrow = portable_narrow,
        .values.transpose = portable_transpose,
        .codec.quantize4 = portable_quantize4,
        .codec.decode4 = portable_decode4,
        .codec.scales = portable_scales,
        .codec.zeros = portable_zeros,
        .codec.nested_scales = nested_scales,
        .codec.quantize8 = quantize8,
        .codec.decode8 = portable_decode8,
        .product.tile_f32 = tile_kernel(WORD_F32, multiply_f32),
        .product.tile_bf16 = tile_kernel(WORD_F32, multiply_f32),
        .product.tile_int8 = tile_kernel(WORD_I16, multiply_i16),
    };
    cpu_fill_loops_portable(kernels);
}
