/* 8-bit Adam on a whole tile of ordinary values, for GPUs on which that is faster.
 *
 * The general step tests and branches several times for each value. This one runs straight through
 * and gives the same bits, provided that no root or quotient came near the ends of f32's range. It
 * learns that only at the end, so until then it stores nothing. */
#ifndef KBIT_GPU_ADAM8_H
#define KBIT_GPU_ADAM8_H

#include "backends/gpu/kernels/state8.h"

#define ORDINARY_LEAST 0x1p-60F
#define ORDINARY_MOST 0x1p59F
#define ORDINARY_LEAST_SQUARE 0x1p-100F

KB_FN bool may_be_ordinary(const step_params *p, const step_tensor_params *tensor) {
    return !p->round_randomly && p->constants.eps >= ORDINARY_LEAST && p->codebook1.negative_key &&
           p->codebook2.positive_key && is_aligned(tensor->param, 16) &&
           is_aligned(tensor->grad, 16) && is_aligned(tensor->state1, 16) &&
           is_aligned(tensor->state2, 16);
}

/* Rises with the magnitude, except that zero comes last. */
KB_FN uint32_t nonzero_rank(float value) {
    return 2 * f32_bits(value) - 1;
}

KB_FN uint32_t lesser(uint32_t a, uint32_t b) {
    return a < b ? a : b;
}

/* A thread has eight values of each half of a block, so that a team's accesses have no gaps. */
#define HALF_BLOCK (STATE_BLOCK / 2)

KB_FN state_run load_halves(KB_GLOBAL void *codes, KB_GLOBAL float *absmax, int64_t index) {
    state_run run;
    run.codes = (KB_GLOBAL uint8_t *)codes + index;
    run.absmax = absmax + (uint64_t)index / STATE_BLOCK;
    const uint64_t low = *(KB_GLOBAL const uint64_t *)run.codes;
    const uint64_t high = *(KB_GLOBAL const uint64_t *)(run.codes + HALF_BLOCK);
    run.old_codes = make_chunk(low, low >> 32, high, high >> 32);
    run.old_absmax = *run.absmax;
    return run;
}

KB_FN void store_halves(const state_run *run, u32x4 codes) {
    *(KB_GLOBAL uint64_t *)run->codes = codes.x | (uint64_t)codes.y << 32;
    *(KB_GLOBAL uint64_t *)(run->codes + HALF_BLOCK) = codes.z | (uint64_t)codes.w << 32;
}

/* encode_state_run, with its limits on the keys instead of the codes, where they cost less. */
KB_FN u32x4 encode_ordinary_run(const codebook_params *codebook, int search,
                                KB_LOCAL const uint32_t *table, const float *values, float absmax) {
    const key_scaling keys = key_scaling_for(codebook, block_scaling_for(absmax, 1.0F));
    uint32_t codes[GPU_RUN];
    KB_UNROLL
    for (int i = 0; i < GPU_RUN; i++) {
        /* Adding 0 clears the sign of -0. */
        float shifted = f32_fma(values[i], keys.first, 0.0F) * keys.second;
        if (search == SEARCH_SIGNED) {
            /* As integers, negative values rise away from zero and stay below the others. */
            const int32_t bits = (int32_t)f32_bits(shifted);
            const int32_t limit = (int32_t)codebook->negative_key;
            shifted = f32_from_bits(bits > limit ? bits : limit);
        } else {
            /* An ordinary square exceeds the limit unless it is 0. */
            const float limit = f32_from_bits(codebook->positive_key);
            shifted = __builtin_fmaxf(shifted, __builtin_fminf(values[i], limit));
        }
        codes[i] = code_by_key(codebook, search, table, shifted);
    }
    return pack_run(codes);
}

/* False, in a whole wave, if its part of the tile is left for the general step. */
KB_FN bool step_ordinary_tile(const step_params *p, const step_constants *c, int dtype,
                              const step_tensor_params *tensor, int64_t tile,
                              KB_LOCAL const state_tables *tables, KB_LOCAL uint32_t *scratch) {
    const int64_t index = tile + thread_id() / GPU_TEAM * STATE_BLOCK + thread_id() % GPU_TEAM * 8;
    KB_GLOBAL uint8_t *param =
        KB_ALIGNED((KB_GLOBAL uint8_t *)tensor->param + index * dtype_bytes(dtype));
    KB_GLOBAL const uint8_t *grad =
        KB_ALIGNED((KB_GLOBAL uint8_t *)tensor->grad + index * dtype_bytes(dtype));
    const state_run run_m = load_halves(tensor->state1, tensor->absmax1, index);
    const state_run run_v = load_halves(tensor->state2, tensor->absmax2, index);
    float params[GPU_RUN], grads[GPU_RUN], m[GPU_RUN], v[GPU_RUN];
    KB_UNROLL
    for (int part = 0; part < 2; part++) {
        load8(dtype, param, part * HALF_BLOCK, 8, params + 8 * part);
        load8(dtype, grad, part * HALF_BLOCK, 8, grads + 8 * part);
    }
    uint32_t least_direction = ~0U, least_square = ~0U;
    float total = c->eps; /* a sum, since a maximum would drop a NaN */
    KB_UNROLL
    for (int i = 0; i < GPU_RUN; i++) {
        step_state state = {state_value(&run_m, tables->values1, i),
                            state_value(&run_v, tables->values2, i), 0.0F};
        const step_moments moments =
            step_advance_moments(c, RULE_ADAM, true, &state, grads[i] * c->gnorm_scale);
        const float bottom = ordinary_sqrt(moments.square) + c->eps;
        params[i] = params[i] * c->decay - c->lr * ordinary_divide(moments.direction, bottom);
        m[i] = state.m;
        v[i] = state.v;
        least_direction = lesser(least_direction, nonzero_rank(moments.direction));
        least_square = lesser(least_square, nonzero_rank(state.v));
        total += __builtin_fabsf(moments.direction) + bottom;
    }
    if (!KB_WHOLE_WAVE(least_direction >= nonzero_rank(ORDINARY_LEAST) &&
                       least_square >= nonzero_rank(ORDINARY_LEAST_SQUARE) &&
                       total < ORDINARY_MOST))
        return false;
    store8(dtype, param, 0, 8, params);
    store8(dtype, param, HALF_BLOCK, 8, params + 8);
    const idle_block idle = idle_mean(&run_m, c->m_decay, tables->values1);
    const float m_absmax = store_absmax(&run_m, idle, GPU_RUN, m, scratch);
    store_halves(&run_m,
                 encode_ordinary_run(&p->codebook1, SEARCH_SIGNED, tables->search1, m, m_absmax));
    const float v_absmax = store_absmax(&run_v, never_idle(), GPU_RUN, v, scratch);
    store_halves(&run_v,
                 encode_ordinary_run(&p->codebook2, SEARCH_POSITIVE, tables->search2, v, v_absmax));
    return true;
}

#endif
