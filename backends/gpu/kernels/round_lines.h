/* Rounds an operand of a product to int8, for any format, shape and alignment. plan_rounded.c says
 * how.
 *
 * A group takes 64 lines, and every `bands`th rotation along them. Four threads share a rotation:
 * four of its butterfly stages stay in a thread, and two are shuffles. A first launch finds each
 * band's largest value, and a second one writes the codes. */
#ifndef KBIT_GPU_ROUND_LINES_H
#define KBIT_GPU_ROUND_LINES_H

#include "backends/gpu/kernels/packed.h"
#include "backends/gpu/kernels/reduce.h"
#include "backends/gpu/kernels/rounded_line.h"

#define ROTATION_LANES (ROTATION / GPU_RUN)

typedef struct {
    float turned[ROTATION][ROUNDING_STRIP + 1];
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

/* This thread's run of the rotation that starts at `k`, in the strip that starts at `line`. */
KB_FN void load_line_run(const rounding_params *p, KB_LOCAL rounding_shared *shared, int64_t line,
                         int64_t k, float *run) {
    const uint32_t across = thread_id() / ROTATION_LANES;
    const uint32_t along = thread_id() % ROTATION_LANES * GPU_RUN;
    const int64_t end = p->first + p->lines;
    const int64_t row = (p->transposed ? k : p->first + line) + across;
    const int64_t column = (p->transposed ? p->first + line : k) + along;
    const int64_t left = (p->transposed ? end : p->length) - column;
    const int valid = row < (p->transposed ? p->length : end) ? valid_part(left, GPU_RUN) : 0;
    group_barrier();
    KB_NO_UNROLL
    for (uint32_t done = 0; done < GPU_RUN; done += 8) {
        float part[8];
        load_source_run(p, shared->values, row, column + done, valid - (int)done, part);
        KB_UNROLL
        for (uint32_t i = 0; i < 8; i++)
            shared->turned[across][along + done + i] = part[i];
    }
    group_barrier();
    KB_UNROLL
    for (uint32_t i = 0; i < GPU_RUN; i++)
        run[i] =
            shared->turned[p->transposed ? along + i : across][p->transposed ? across : along + i];
}

KB_FN void rotate_run(float *run) {
    const uint32_t lane = thread_id() % ROTATION_LANES;
    const float factor = lane == 3 ? -ROTATION_ENTRY : ROTATION_ENTRY;
    KB_UNROLL
    for (int i = 0; i < GPU_RUN; i++)
        run[i] *= (i % 4 == 3) != (i / 4 == 3) ? -factor : factor;
    KB_UNROLL
    for (int stage = 0; stage < 4; stage++) {
        KB_UNROLL
        for (int i = 0; i < GPU_RUN; i++) {
            if (i >> stage & 1) {
                const float first = run[i ^ 1 << stage];
                run[i ^ 1 << stage] = first + run[i];
                run[i] = first - run[i];
            }
        }
    }
    KB_UNROLL
    for (uint32_t mask = 1; mask <= 2; mask++) {
        KB_UNROLL
        for (int i = 0; i < GPU_RUN; i++)
            run[i] = f32_fma(run[i], lane & mask ? -1.0F : 1.0F,
                             f32_from_bits(shuffle_xor(f32_bits(run[i]), mask)));
    }
}

KB_FN u32x4 round_run(const float *run, float factor) {
    uint32_t words[4] = {0, 0, 0, 0};
    KB_UNROLL
    for (int i = 0; i < GPU_RUN; i++)
        words[i / 4] |= (f32_bits(f32_fma(run[i], factor, 0x1.8p23F)) & 0xffU) << (8 * (i % 4));
    return make_chunk(words[0], words[1], words[2], words[3]);
}

KB_FN void round_band(const rounding_params *p, KB_LOCAL rounding_shared *shared, int64_t strip,
                      uint32_t band) {
    const int64_t line = strip + thread_id() / ROTATION_LANES;
    const uint32_t along = thread_id() % ROTATION_LANES * GPU_RUN;
    const bool writes = !p->measures && line < p->lines;
    const float factor = writes ? factor_of_measured_line(p, line, band == 0 && along == 0) : 0.0F;
    uint32_t largest = 0;
    for (int64_t k = band * ROTATION; k < p->length; k += p->bands * ROTATION) {
        float run[GPU_RUN];
        load_line_run(p, shared, strip, k, run);
        rotate_run(run);
        KB_UNROLL
        for (int i = 0; i < GPU_RUN; i++)
            largest = max_u32(largest, f32_magnitude_bits(run[i]));
        if (writes)
            *(KB_GLOBAL u32x4 *)(p->codes + line * p->ld_codes + k + along) =
                round_run(run, factor);
    }
    largest = reduce_in_team(REDUCE_MAX, largest, ROTATION_LANES);
    if (p->measures && line < p->lines && along == 0)
        p->partials[band * p->lines + line] = largest;
}

KB_KERNEL(round_lines, rounding_params, 2) {
    KB_SHARED rounding_shared shared;
    share_code_values(&KB_PARAMS->weight, shared.values);
    wait_for_inputs();
    const uint32_t items = (uint32_t)divide_up(p.lines, ROUNDING_STRIP) * p.bands;
    for (uint32_t item = group_id(); item < items; item += group_count())
        round_band(&p, &shared, (int64_t)(item / p.bands) * ROUNDING_STRIP, item % p.bands);
}

#endif
