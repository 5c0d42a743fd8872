/* Two walks for the fixed-point kernel on AVX2, where decoding a step takes more instructions than
 * multiplying it by a row of x. */
#ifndef KBIT_CPU_X86_AVX2_FIXED_H
#define KBIT_CPU_X86_AVX2_FIXED_H

#include "backends/cpu/x86/fixed.h"

/* Both split the codes a step ahead, or else what waits for their load fills the scheduler. */
typedef struct {
    __m256i halves[2];
} split_step;

CPU_INLINE split_step split(vu stored, bool reorders) {
    const vu codes = v_in_register(reorders ? v_reorder_groups(stored, v_pair_halves()) : stored);
    split_step step = {{step_nibbles(codes, 0), step_nibbles(codes, 1)}};
    /* Or else gcc moves this down to its use. */
    __asm__ volatile("" : "+x"(step.halves[0]), "+x"(step.halves[1]));
    return step;
}

CPU_INLINE whole_step look_up(const code4_table *table, split_step step) {
    whole_step weights;
    look_up_pairs(weights.parts, table, step.halves[0]);
    look_up_pairs(weights.parts + PAIRS / 2, table, step.halves[1]);
    return weights;
}

/* For a table with no low bytes. Parting even and odd bytes gives the order of v_pair_halves. */
CPU_INLINE whole_step look_up_in_halves(const code4_table *table, split_step step) {
    whole_step weights;
    UNROLLED_FOR (int64_t half = 0; half < 2; half++) {
        const vh bytes = (vh)_mm256_shuffle_epi8(table->planes[1], step.halves[half]);
        weights.parts[2 * half] = (vu)(bytes << 8);
        weights.parts[2 * half + 1] = (vu)(bytes & 0xff00);
    }
    return weights;
}

CPU_INLINE vf lane_scales(const float *first, int shift) {
    return v_permute4((vf)v_repeat_128(_mm_loadu_si128((const void *)first)),
                      v_lane_numbers() * CODES_PER_LANE >> shift);
}

typedef enum { SCALES_NESTED, SCALES_OF_STEPS, SCALES_OF_GROUPS, SCALES_OF_HALVES } scale_form;

/* Two rows of weights, whose steps hide each other's latency, and one of x. */
typedef struct {
    scale_form form;
    const cpu_dot4 *dot;
    const code4_table *table;
    const uint8_t *codes, *upcoming; /* of the first row */
    const fixed_step *x;
    const float *scales[2];
    const uint8_t *scale_codes[2];
    vf factors[2], offset;
    split_step begun[2];
    vf sums[2];
} two_rows;

CPU_INLINE void begin_step(two_rows *two, int i) {
    two->begun[i] = split(v_load_words(two->codes + i * two->dot->code_stride),
                          two->form == SCALES_OF_HALVES && !two->table->has_no_low_bytes);
}

CPU_INLINE vf step_scales(const two_rows *two, int i, int64_t step) {
    if (two->form == SCALES_NESTED)
        return v_fma(_mm256_set1_ps(two->dot->nested->scale_values[two->scale_codes[i][step]]),
                     two->factors[i], two->offset);
    if (two->form == SCALES_OF_STEPS)
        return _mm256_set1_ps(two->scales[i][step * STEP >> two->dot->scale_shift]);
    const int shift = two->form == SCALES_OF_GROUPS ? GROUP_SHIFT : GROUP_SHIFT - 1;
    return lane_scales(two->scales[i] + step * (STEP >> shift), shift);
}

CPU_INLINE void add_step(two_rows *two, int64_t step, bool is_last) {
    prefetch_at(two->upcoming, step * 2 * VECTOR_BYTES);
    two->codes += VECTOR_BYTES;
    /* Or else gcc works out the second row's addresses anew in each step. */
    __asm__("" : "+r"(two->codes), "+r"(step));
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        const vf scales = step_scales(two, i, step);
        const whole_step weights = two->form == SCALES_OF_HALVES && two->table->has_no_low_bytes
                                       ? look_up_in_halves(two->table, two->begun[i])
                                       : look_up(two->table, two->begun[i]);
        if (!is_last)
            begin_step(two, i);
        two->sums[i] = add_products(two->sums[i], &weights, scales, two->x);
    }
    two->x++;
}

CPU_INLINE void add_steps(two_rows *two, int64_t first, int64_t end) {
    begin_step(two, 0);
    begin_step(two, 1);
    for (int64_t step = first; step < end - 1; step++)
        add_step(two, step, false);
    add_step(two, end - 1, true);
}

/* A step is a block. The steps go in runs within which neither row's factor changes. */
CPU_INLINE void add_nested_steps(two_rows *two, int64_t row, int64_t steps) {
    const cpu_weight4 *weight = two->dot->nested;
    two->offset = _mm256_set1_ps(nested_term(weight->offsets, 0));
    for (int64_t step = 0; step < steps;) {
        int64_t end = steps;
        UNROLLED_FOR (int i = 0; i < 2; i++) {
            const int64_t first = two->dot->first_block + (row + i) * two->dot->scale_stride;
            two->scale_codes[i] = weight->scale_codes + first;
            two->factors[i] = _mm256_set1_ps(nested_term(weight->factors, first + step));
            end = min64(end, ((first + step) | (KBIT_NESTED_BLOCK - 1)) + 1 - first);
        }
        add_steps(two, step, end);
        step = end;
    }
}

CPU_INLINE void walk_in_twos(scale_form form, cpu_dot4 dot, const code4_table *table, float unit) {
    for (int64_t row = 0; row < dot.rows; row += 2) {
        two_rows two = {.form = form,
                        .dot = &dot,
                        .table = table,
                        .codes = dot.codes + row * dot.code_stride,
                        .upcoming = dot.upcoming + row * (dot.k / 2),
                        .x = dot.x,
                        .scales = {dot.scales + row * dot.scale_stride,
                                   dot.scales + (row + 1) * dot.scale_stride}};
        if (form == SCALES_NESTED)
            add_nested_steps(&two, row, dot.k / STEP);
        else
            add_steps(&two, 0, dot.k / STEP);
        UNROLLED_FOR (int i = 0; i < 2; i++)
            dot.sums[row + i] += v_sum(two.sums[i]) * unit;
    }
}

/* What the next two functions take. Nested scales come in no other shape. */
CPU_INLINE bool goes_in_twos(const cpu_dot4 *dot) {
    return dot->x_rows == 1 && dot->rows % 2 == 0 && dot->k % STEP == 0;
}

CPU_INLINE void multiply_in_twos(const cpu_dot4 *dot, code4_table table, float unit) {
    if (dot->scale_shift > GROUP_SHIFT)
        walk_in_twos(SCALES_OF_STEPS, *dot, &table, unit);
    else if (dot->scale_shift == GROUP_SHIFT)
        walk_in_twos(SCALES_OF_GROUPS, *dot, &table, unit);
    else
        walk_in_twos(SCALES_OF_HALVES, *dot, &table, unit);
}

CPU_INLINE void multiply_nested_in_twos(cpu_dot4 dot, code4_table table, float unit) {
    const cpu_weight4 weight = *dot.nested;
    dot.nested = &weight;
    walk_in_twos(SCALES_NESTED, dot, &table, unit);
}

/* `count` is STEP, or one group at the end of a row. */
CPU_INLINE split_step load_split(const cpu_dot4 *dot, const uint8_t *codes, int64_t count) {
    return split(count < STEP ? v_load_groups(codes, count) : v_load_words(codes),
                 dot->scale_shift < GROUP_SHIFT);
}

/* Adds a step of every row of weights to `sums`, which are [rows][x_rows]. */
CPU_INLINE void add_to_all_rows(const cpu_dot4 *dot, const code4_table *table, vf *sums, int64_t at,
                                int64_t count) {
    const uint8_t *codes = dot->codes + (at >> 1);
    const uint8_t *upcoming = dot->upcoming + (at >> 1) * dot->rows;
    const float *first = dot->scales + (at >> dot->scale_shift);
    const fixed_step *x = (const fixed_step *)dot->x + at / STEP * dot->x_rows;
    split_step begun = load_split(dot, codes, count);
    for (int64_t row = 0; row < dot->rows; row++) {
        const whole_step weights = look_up(table, begun);
        vf scales = lane_scales(first + row * dot->scale_stride, dot->scale_shift);
        /* The scales past the end are the next row's, and may be NaN. */
        if (count < STEP)
            scales = _mm256_zextps128_ps256(_mm256_castps256_ps128(scales));
        if (row + 1 < dot->rows)
            codes += dot->code_stride;
        begun = load_split(dot, codes, count);
        prefetch_at(upcoming, row * VECTOR_BYTES);
#pragma GCC unroll 4
        for (int64_t i = 0; i < dot->x_rows; i++, sums++)
            *sums = add_products(*sums, &weights, scales, x + i);
    }
}

/* With the sums in memory, a step is decoded once for up to MAX_LANES rows of x. */
CPU_INLINE void multiply_all_rows(cpu_dot4 dot, code4_table table, float unit) {
    const int64_t whole = dot.k - dot.k % STEP;
    vf sums[MAX_LANES * MAX_LANES];
    memset(sums, 0, (size_t)(dot.rows * dot.x_rows) * sizeof *sums);
    for (int64_t at = 0; at < whole; at += STEP)
        add_to_all_rows(&dot, &table, sums, at, STEP);
    if (whole < dot.k)
        add_to_all_rows(&dot, &table, sums, whole, CODE_GROUP);
    for (int64_t row = 0; row < dot.rows; row++)
        for (int64_t i = 0; i < dot.x_rows; i++)
            dot.sums[i * dot.sums_stride + row] += v_sum(sums[row * dot.x_rows + i]) * unit;
}

#endif
