/* Rounds an operand of a product to int8, for any format, shape and alignment. plan_rounded.c says
 * how.
 *
 * A thread takes every `bands`th rotation along one line. It keeps the values as bf16, in slots of
 * shared memory that no other reads, and makes 16 results at a time, which spares registers. Where
 * the lines are columns, eight threads load a row each and transpose them by shuffles, which even
 * the waves of a roomy kernel allow. A first launch finds each band's largest value, and a second
 * one writes the codes.
 *
 * Keep barriers out of the loops: Intel's OpenCL runtime for CPUs miscompiles them here. */
#ifndef KBIT_GPU_ROUND_LINES_H
#define KBIT_GPU_ROUND_LINES_H

#include "backends/gpu/kernels/packed.h"
#include "backends/gpu/kernels/rounded_line.h"

typedef struct {
    uint32_t pairs[ROTATION / 2][GPU_GROUP];
    float values[CODES4];
} rounding_shared;

KB_FN void load_source_run(const rounding_params *p, KB_LOCAL const float *values, int64_t row,
                           int64_t column, int valid, float *out) {
    if (p->x)
        load8(p->dtype, p->x, row * p->ld + column, valid, out);
    else
        decode_run(&p->weight, values, IS_PACKED(p->weight), weight_offset(&p->weight), p->ld, row,
                   column, valid, out);
}

KB_FN float shuffle_float(float value, uint32_t mask) {
    return f32_from_bits(shuffle_xor(f32_bits(value), mask));
}

KB_FN void transpose_runs(float *run) {
    KB_UNROLL
    for (int stage = 0; stage < 3; stage++) {
        const bool is_high = thread_id() >> stage & 1;
        KB_UNROLL
        for (int i = 0; i < 8; i++) {
            if (i >> stage & 1) {
                const int low = i ^ 1 << stage;
                const float other = shuffle_float(is_high ? run[low] : run[i], 1U << stage);
                run[low] = is_high ? other : run[low];
                run[i] = is_high ? run[i] : other;
            }
        }
    }
}

/* The line's values from `k` on, with zeros outside the operand. */
KB_FN void load_rotation(const rounding_params *p, KB_LOCAL rounding_shared *shared, int64_t line,
                         int64_t k) {
    const uint32_t lane = thread_id() % 8;
    const int64_t end = p->first + p->lines;
    KB_NO_UNROLL
    for (int done = 0; done < ROTATION; done += 8) {
        const int64_t row = p->transposed ? k + done + lane : p->first + line;
        const int64_t column = p->transposed ? p->first + line - lane : k + done;
        const int64_t left = (p->transposed ? end : p->length) - column;
        const int valid = row < (p->transposed ? p->length : end) ? valid_part(left, 8) : 0;
        float run[8];
        load_source_run(p, shared->values, row, column, valid, run);
        if (p->transposed)
            transpose_runs(run);
        KB_UNROLL
        for (int i = 0; i < 8; i += 2)
            shared->pairs[(done + i) / 2][thread_id()] = pack_bf16(run[i], run[i + 1]);
    }
}

KB_FN float held_value(KB_LOCAL const rounding_shared *shared, int i) {
    return widen(GPU_BF16, shared->pairs[i / 2][thread_id()] >> (16 * (i % 2)));
}

/* One of the rotation's four runs of results. */
KB_FN void rotate_run(KB_LOCAL const rounding_shared *shared, int part, float *v) {
    const float odd = part & 1 ? -1.0F : 1.0F;
    const float high = part & 2 ? -1.0F : 1.0F;
    KB_UNROLL
    for (int i = 0; i < GPU_RUN; i++) {
        const float first = f32_fma(held_value(shared, i + GPU_RUN), odd, held_value(shared, i));
        const float second =
            f32_fma(held_value(shared, i + 3 * GPU_RUN), -odd, held_value(shared, i + 2 * GPU_RUN));
        v[i] = f32_fma(second, high, first) *
               ((i % 4 == 3) != (i / 4 == 3) ? -ROTATION_ENTRY : ROTATION_ENTRY);
    }
    KB_UNROLL
    for (int stage = 0; stage < 4; stage++) {
        KB_UNROLL
        for (int i = 0; i < GPU_RUN; i++) {
            if (i >> stage & 1) {
                const float first = v[i ^ 1 << stage];
                v[i ^ 1 << stage] = first + v[i];
                v[i] = first - v[i];
            }
        }
    }
}

KB_FN u32x4 round_run(const float *run, float factor) {
    uint32_t words[4] = {0, 0, 0, 0};
    KB_UNROLL
    for (int i = 0; i < GPU_RUN; i++)
        words[i / 4] |= (f32_bits(f32_fma(run[i], factor, 0x1.8p23F)) & 0xffU) << (8 * (i % 4));
    return make_chunk(words[0], words[1], words[2], words[3]);
}

KB_FN void round_band(const rounding_params *p, KB_LOCAL rounding_shared *shared,
                      int64_t first_line, uint32_t band) {
    const int64_t line = first_line + thread_id();
    const bool writes = !p->measures && line < p->lines;
    const float factor = writes ? factor_of_measured_line(p, line, band == 0) : 0.0F;
    uint32_t largest = 0;
    for (int64_t k = band * ROTATION; k < p->length; k += p->bands * ROTATION) {
        load_rotation(p, shared, line, k);
        KB_NO_UNROLL
        for (int part = 0; part < ROTATION / GPU_RUN; part++) {
            float run[GPU_RUN];
            rotate_run(shared, part, run);
            KB_UNROLL
            for (int i = 0; i < GPU_RUN; i++)
                largest = max_u32(largest, f32_magnitude_bits(run[i]));
            if (writes)
                ((KB_GLOBAL u32x4 *)(p->codes + line * p->ld_codes + k))[part] =
                    round_run(run, factor);
        }
    }
    if (p->measures && line < p->lines)
        p->partials[band * p->lines + line] = largest;
}

KB_ROOMY_KERNEL(round_lines, rounding_params, 2) {
    KB_SHARED rounding_shared shared;
    share_code_values(&KB_PARAMS->weight, shared.values);
    wait_for_inputs();
    const uint32_t items = (uint32_t)divide_up(p.lines, GPU_GROUP) * p.bands;
    for (uint32_t item = group_id(); item < items; item += group_count())
        round_band(&p, &shared, (int64_t)(item / p.bands) * GPU_GROUP, item % p.bands);
}

#endif
