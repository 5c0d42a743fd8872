/* Loops without branches over f32 values in the first-level cache. This file is built once for
 * each tier, and the compiler vectorises it: so the rules in common/ run as they are written, and
 * every tier gives the same bits. */
#include "backends/cpu/kernels/loops.h"

enum { PARTIAL_SUMS = 16 };

static void add(float *restrict sums, const float *restrict values, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        sums[i] += values[i];
}

static void add_blend(float *sums, int64_t count, const float (*rows)[BLEND_COLUMNS],
                      const float *factors, int64_t terms) {
    float blend[BLEND_COLUMNS] = {0};
    for (int64_t term = 0; term < terms; term++) {
#pragma omp simd
        for (int i = 0; i < BLEND_COLUMNS; i++)
            blend[i] += rows[term][i] * factors[term];
    }
    add(sums, blend, count);
}

static float sum_squares(const float *values, int64_t count) {
    float partial[PARTIAL_SUMS] = {0};
    int64_t at = 0;
    for (; at + PARTIAL_SUMS <= count; at += PARTIAL_SUMS) {
#pragma omp simd
        for (int i = 0; i < PARTIAL_SUMS; i++)
            partial[i] += values[at + i] * values[at + i];
    }
    float sum = 0.0F;
    for (; at < count; at++)
        sum += values[at] * values[at];
    for (int i = 0; i < PARTIAL_SUMS; i++)
        sum += partial[i];
    return sum;
}

/* Conditions are all ones or all zeros: unlike bool, that vectorises well. */
CPU_INLINE uint32_t mask_if(bool condition) {
    return condition ? UINT32_MAX : 0;
}

CPU_INLINE float choose(uint32_t mask, float if_set, float if_clear) {
    return f32_from_bits((f32_bits(if_set) & mask) | (f32_bits(if_clear) & ~mask));
}

CPU_INLINE uint32_t mask_if_finite(float value) {
    return mask_if((int32_t)f32_magnitude_bits(value) < (int32_t)F32_INFINITY);
}

CPU_INLINE int32_t larger_magnitude(int32_t largest, float value) {
    const int32_t magnitude = (int32_t)f32_magnitude_bits(value);
    return magnitude > largest ? magnitude : largest;
}

CPU_INLINE void step_values(step_constants c, int rule, bool skip_zeros, bool bounded,
                            cpu_step_span span) {
    const int32_t largest_kept = (int32_t)(span.quantized ? F32_INFINITY - 1 : F32_MAGNITUDE);
#pragma GCC ivdep
    for (int64_t i = 0; i < span.count; i++) {
        const step_state old = {span.m[i], rule_has_v(rule) ? span.v[i] : 0.0F,
                                rule == RULE_ADEMAMIX ? span.s[i] : 0.0F};
        const float p = span.p[i];
        const float g = span.grad[i] * c.gnorm_scale;
        step_state state = old;
        const float u = step_update(&c, rule, bounded, &state, p, g);
        const uint32_t skipped = mask_if(skip_zeros && g == 0.0F);
        state.m = choose(skipped, old.m, state.m);
        state.v = choose(skipped, old.v, state.v);
        state.s = choose(skipped, old.s, state.s);
        const uint32_t kept =
            mask_if(larger_magnitude(larger_magnitude(larger_magnitude(0, state.m), state.v),
                                     state.s) <= largest_kept);
        span.m[i] = choose(kept, state.m, 0.0F);
        if (rule_has_v(rule))
            span.v[i] = choose(kept, state.v, 0.0F);
        if (rule == RULE_ADEMAMIX)
            span.s[i] = choose(kept, state.s, 0.0F);
        span.u[i] = choose(kept & ~skipped, u, 0.0F);
        span.p[i] = choose(kept & ~skipped, p * c.decay - span.rate * u, p);
    }
}

/* Where the rule itself depends on `quantized`, a loop is vectorized only if that is a constant. */
CPU_INLINE void step_span(step_constants c, int rule, bool skip_zeros, cpu_step_span span) {
    if (rule_has_v(rule) && span.quantized)
        step_values(c, rule, skip_zeros, true, span);
    else
        step_values(c, rule, skip_zeros, false, span);
}

static void step(const step_constants *constants, const cpu_step_span *span) {
#define STEP_CASE(rule)                                                                            \
    case rule:                                                                                     \
        if (constants->skip_zeros)                                                                 \
            step_span(*constants, rule, true, *span);                                              \
        else                                                                                       \
            step_span(*constants, rule, false, *span);                                             \
        break;
    switch (constants->rule) {
        STEP_CASE(RULE_ADAM)
        STEP_CASE(RULE_ADEMAMIX)
        STEP_CASE(RULE_LION)
        STEP_CASE(RULE_MOMENTUM)
        STEP_CASE(RULE_RMSPROP)
        STEP_CASE(RULE_ADAGRAD)
    }
#undef STEP_CASE
}

static void round_randomly(float *values, int64_t count, kbit_dtype dtype, uint32_t key,
                           int64_t first) {
    if (dtype == KBIT_BF16)
        for (int64_t i = 0; i < count; i++)
            values[i] = round_randomly_to_bf16(values[i], rounding_noise(key, first + i));
    else
        for (int64_t i = 0; i < count; i++)
            values[i] = round_randomly_to_f16(values[i], rounding_noise(key, first + i));
}

CPU_INLINE uint32_t mask_if_outlier(float value, uint32_t limit) {
    const int32_t magnitude = (int32_t)f32_magnitude_bits(value);
    return mask_if(magnitude >= (int32_t)limit) & mask_if(magnitude <= (int32_t)F32_INFINITY);
}

CPU_INLINE uint32_t larger_inlier(uint32_t largest, float value, uint32_t limit) {
    const uint32_t magnitude = f32_magnitude_bits(value) & ~mask_if_outlier(value, limit);
    return magnitude > largest ? magnitude : largest;
}

static void int8_mark_outliers(uint8_t *restrict outliers, cpu_int8_span span) {
    for (int64_t i = 0; i < span.count; i++)
        outliers[i] |= mask_if_outlier(span.x[i], span.limit) & 1U;
}

static uint32_t int8_largest(cpu_int8_span span) {
    uint32_t largest = 0;
    for (int64_t i = 0; i < span.count; i++)
        largest = larger_inlier(largest, span.x[i], span.limit);
    return largest;
}

static void int8_largest_by_column(uint32_t *restrict largest, cpu_int8_span span) {
    for (int64_t i = 0; i < span.count; i++)
        largest[i] = larger_inlier(largest[i], span.x[i], span.limit);
}

/* Next to 1.5 * 2^23 floats are whole numbers, so the addition rounds half to even and leaves the
 * code in the low bits. */
CPU_INLINE int8_t int8_code(float value, float absmax, uint32_t dropped) {
    const float scaled = block_normalize(block_scaling_for(absmax, INT8_RANGE), value);
    return (int8_t)(f32_bits(scaled + 0x1.8p23F) & mask_if_finite(absmax) & ~dropped);
}

static void int8_encode(int8_t *restrict codes, cpu_int8_span span, float absmax,
                        const uint8_t *restrict dropped) {
    if (dropped)
        for (int64_t i = 0; i < span.count; i++)
            codes[i] = int8_code(span.x[i], absmax, mask_if(dropped[i]));
    else
        for (int64_t i = 0; i < span.count; i++)
            codes[i] = int8_code(span.x[i], absmax, 0);
}

static void int8_encode_by_column(int8_t *restrict codes, cpu_int8_span span, const float *absmax) {
    for (int64_t i = 0; i < span.count; i++)
        codes[i] = int8_code(span.x[i], absmax[i], mask_if_outlier(span.x[i], span.limit));
}

static void int8_decode(float *restrict dst, const int8_t *codes, int64_t count,
                        const float *absmax, kbit_axis axis) {
    if (axis == KBIT_PER_ROW)
        for (int64_t i = 0; i < count; i++)
            dst[i] = ((float)codes[i] * *absmax) * INT8_INVERSE_RANGE;
    else
        for (int64_t i = 0; i < count; i++)
            dst[i] = ((float)codes[i] * absmax[i]) * INT8_INVERSE_RANGE;
}

static void int8_rescale(float *restrict dst, const int32_t *product, int64_t count, float x_absmax,
                         const float *w_absmax) {
    const float factor = x_absmax * INT8_INVERSE_RANGE;
    for (int64_t i = 0; i < count; i++)
        dst[i] = ((float)product[i] * factor) * (w_absmax[i] * INT8_INVERSE_RANGE);
}

static int32_t int8_sum(const int8_t *codes, int64_t count) {
    int32_t sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += codes[i];
    return sum;
}

CPU_INLINE void int8_run_to_words(void *restrict dst, cpu_word word, const int8_t *restrict codes,
                                  int64_t first, int64_t count) {
    if (word == WORD_I16) {
        for (int64_t i = 0; i < count; i++)
            ((int16_t *)dst)[first + i] = (int16_t)codes[first + i];
        return;
    }
    const uint8_t flip = word == WORD_OFFSET_I8 ? INT8_OFFSET : 0;
    for (int64_t i = 0; i < count; i++)
        ((uint8_t *)dst)[first + i] = (uint8_t)codes[first + i] ^ flip;
}

static void int8_to_words(void *dst, int64_t dst_stride, cpu_word word, const int8_t *codes,
                          const cpu_region *region) {
    const cpu_region area = *region;
    for (int64_t row = 0; row < area.rows; row++) {
        const int8_t *src = codes + area.first + row * area.stride;
        void *out = (uint32_t *)dst + row * dst_stride;
        int64_t at = 0;
        for (; at + CACHE_LINE <= area.columns; at += CACHE_LINE) {
            prefetch_at(codes, area.first + area.ahead + row * area.ahead_stride + at);
            int8_run_to_words(out, word, src, at, CACHE_LINE);
        }
        int8_run_to_words(out, word, src, at, area.columns - at);
    }
}

void TIERED(cpu_fill_loops)(cpu_kernels *kernels) {
    kernels->product.add = add;
    kernels->product.add_blend = add_blend;
    kernels->optimizer.sum_squares = sum_squares;
    kernels->optimizer.step = step;
    kernels->optimizer.round_randomly = round_randomly;
    kernels->int8.mark_outliers = int8_mark_outliers;
    kernels->int8.largest = int8_largest;
    kernels->int8.largest_by_column = int8_largest_by_column;
    kernels->int8.encode = int8_encode;
    kernels->int8.encode_by_column = int8_encode_by_column;
    kernels->int8.decode = int8_decode;
    kernels->int8.rescale = int8_rescale;
    kernels->int8.sum = int8_sum;
    kernels->int8.to_words = int8_to_words;
}
