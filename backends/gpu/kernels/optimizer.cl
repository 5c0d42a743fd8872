/* One optimizer step over the tensors listed in the kernel's parameters.
 *
 * With 8-bit state a thread keeps a run of 16 values in registers, and a team of 16 threads is one
 * block: decode, update, absmax and encode happen in one pass with no barrier, from tables that a
 * group loads once. Adam, the usual case, has an instance per type; the others share one kernel.
 *
 * max_unorm needs each tensor's norms first. That pass runs as a launch of its own when there is
 * workspace for the sums, and otherwise in the group that then updates the whole tensor. */
#include "backends/gpu/kernels/adam8.h"

#define STEP_STATE32 0
#define STEP_STATE8 1
#define STEP_ADAM8 2 /* Adam with the usual codebooks, and neither max_unorm nor skip_zeros */

/* What a thread knows while it works through one segment. */
typedef struct {
    step_constants constants;
    int rule, dtype;
    bool plain; /* STEP_ADAM8 */
    bool measuring;
    float step_size; /* lr times the clip */
    uint32_t key;
    float p_squares, u_squares;
} stepper;

/* Steps one value; false if its 8-bit state must be zeroed. */
KB_FN bool step_value(stepper *s, bool quantized, step_state *state, float *p, float gradient) {
    const float g = gradient * s->constants.gnorm_scale;
    step_state next = *state;
    const float u = step_update(&s->constants, s->rule, quantized, &next, *p, g);
    const bool skipped = s->constants.skip_zeros && g == 0.0F;
    if (!skipped)
        *state = next;
    const bool storable = !quantized || step_state_is_finite(*state);
    const bool moves = storable && !skipped;
    if (s->measuring) {
        s->p_squares = f32_fma(*p, *p, s->p_squares);
        s->u_squares = moves ? f32_fma(u, u, s->u_squares) : s->u_squares;
    }
    *p = moves ? *p * s->constants.decay - s->step_size * u : *p;
    return storable;
}

KB_FN void store_params(const step_params *p, const stepper *s, KB_GLOBAL void *param,
                        int64_t index, int valid, float *values) {
    if (p->round_randomly && s->dtype != GPU_F32) {
        KB_UNROLL
        for (int i = 0; i < 8; i++) {
            const uint32_t noise = rounding_noise(s->key, index + i);
            values[i] = s->dtype == GPU_BF16 ? round_randomly_to_bf16(values[i], noise)
                                             : round_randomly_to_f16(values[i], noise);
        }
    }
    store8(s->dtype, param, index, valid, values);
}

KB_FN void step_tile32(const step_params *p, stepper *s, const step_tensor_params *tensor,
                       int64_t tile) {
    KB_NO_UNROLL
    for (int64_t index = tile + 8 * thread_id(); index < min_i64(tile + GPU_TILE, tensor->count);
         index += 8 * GPU_GROUP) {
        const int valid = valid_part(tensor->count - index, 8);
        const int valid_v = rule_has_v(s->rule) ? valid : 0;
        const int valid_slow = s->rule == RULE_ADEMAMIX ? valid : 0;
        const raw8 raw_p = load_raw8(s->dtype, tensor->param, index, valid);
        const raw8 raw_g = load_raw8(s->dtype, tensor->grad, index, valid);
        float params[8], grads[8], m[8], v[8], slow[8];
        load8(GPU_F32, tensor->state1, index, valid, m);
        load8(GPU_F32, tensor->state2, index, valid_v, v);
        load8(GPU_F32, tensor->state1, tensor->count + index, valid_slow, slow);
        unpack8(s->dtype, raw_p, params);
        unpack8(s->dtype, raw_g, grads);
        KB_UNROLL
        for (int i = 0; i < 8; i++) {
            step_state state = {m[i], v[i], slow[i]};
            if (i < valid)
                step_value(s, false, &state, &params[i], grads[i]);
            m[i] = state.m;
            v[i] = state.v;
            slow[i] = state.s;
        }
        if (s->measuring)
            continue;
        store_params(p, s, tensor->param, index, valid, params);
        store8(GPU_F32, tensor->state1, index, valid, m);
        store8(GPU_F32, tensor->state2, index, valid_v, v);
        store8(GPU_F32, tensor->state1, tensor->count + index, valid_slow, slow);
    }
}

KB_FN void step_tile8(const step_params *p, stepper *s, const step_tensor_params *tensor,
                      int64_t tile, KB_LOCAL const state_tables *tables,
                      KB_LOCAL uint32_t *scratch) {
    const int64_t index = tile + GPU_RUN * thread_id();
    const int64_t block = (int64_t)((uint64_t)index / STATE_BLOCK);
    const int valid = valid_part(tensor->count - index, GPU_RUN);
    const bool has_v = rule_has_v(s->rule);
    const bool has_slow = s->rule == RULE_ADEMAMIX;
    const raw16 raw_p = load_raw16(s->dtype, tensor->param, index, valid);
    const raw16 raw_g = load_raw16(s->dtype, tensor->grad, index, valid);
    const state_run run_m =
        load_state_run(tensor->state1, tensor->absmax1, index, block, true, valid);
    const state_run run_v =
        load_state_run(tensor->state2, tensor->absmax2, index, block, has_v, valid);
    const state_run run_slow =
        load_state_run(tensor->state1, tensor->absmax1, tensor->count + index,
                       divide_up(tensor->count, STATE_BLOCK) + block, has_slow, valid);
    float m[GPU_RUN], v[GPU_RUN], slow[GPU_RUN];
    KB_UNROLL
    for (int part = 0; part < 2; part++) {
        float params[8], grads[8];
        unpack8(s->dtype, raw_p.part[part], params);
        unpack8(s->dtype, raw_g.part[part], grads);
        KB_UNROLL
        for (int j = 0; j < 8; j++) {
            const int i = 8 * part + j;
            step_state state;
            state.m = state_value(&run_m, tables->values1, i);
            state.v = has_v ? state_value(&run_v, tables->values2, i) : 0.0F;
            state.s = has_slow ? state_value(&run_slow, tables->values1, i) : 0.0F;
            /* Past the tensor's end the update is harmless, unless it would be measured. */
            const bool kept = (i < valid || !s->measuring) &&
                              step_value(s, true, &state, &params[j], grads[j]) && i < valid;
            m[i] = kept ? state.m : 0.0F;
            v[i] = kept ? state.v : 0.0F;
            slow[i] = kept ? state.s : 0.0F;
        }
        if (!s->measuring)
            store_params(p, s, tensor->param, index + 8 * part, valid - 8 * part, params);
    }
    if (s->measuring)
        return;
    const int search1 = s->plain ? SEARCH_SIGNED : SEARCH_ANY;
    const int search2 = s->plain ? SEARCH_POSITIVE : SEARCH_ANY;
    const idle_block idle_m = idle_mean(&run_m, s->constants.m_decay, tables->values1);
    store_chunk(run_m.codes, valid,
                encode_state_run(&p->codebook1, search1, tables->search1, rule_squares_m(s->rule),
                                 m, store_absmax(&run_m, idle_m, valid, m, scratch)));
    if (has_v)
        store_chunk(run_v.codes, valid,
                    encode_state_run(&p->codebook2, search2, tables->search2, true, v,
                                     store_absmax(&run_v, never_idle(), valid, v, scratch)));
    if (has_slow) {
        const idle_block idle = idle_mean(&run_slow, s->constants.s_decay, tables->values1);
        store_chunk(run_slow.codes, valid,
                    encode_state_run(&p->codebook1, search1, tables->search1, false, slow,
                                     store_absmax(&run_slow, idle, valid, slow, scratch)));
    }
}

KB_FN uint32_t find_tensor(const step_params *p, uint32_t segment) {
    uint32_t low = 0;
    for (uint32_t high = p->tensor_count - 1; low < high;) {
        const uint32_t middle = (low + high) / 2;
        if (KB_PARAM_AT(step_tensor_params, p->tensors, middle).segment_end > segment)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* Turns the threads' sums of squares into the step size, or leaves them for the next launch. */
KB_FN void finish_norms(const step_params *p, stepper *s, uint32_t segment,
                        KB_LOCAL uint32_t *scratch) {
    const float p_squares = reduce_sum(s->p_squares, GPU_GROUP, scratch);
    const float u_squares = reduce_sum(s->u_squares, GPU_GROUP, scratch);
    s->step_size = s->constants.lr * step_clip(s->constants.max_unorm, p_squares, u_squares);
    if (p->last_pass == STEP_PASS_MEASURE && thread_id() == 0) {
        p->norms[2 * segment] = p_squares;
        p->norms[2 * segment + 1] = u_squares;
    }
}

KB_FN void step_segment(const step_params *p, stepper *s, int kind, uint32_t position,
                        uint32_t segment, int64_t step, KB_LOCAL const state_tables *tables,
                        KB_LOCAL uint32_t *scratch) {
    const step_tensor_params *tensor = &KB_PARAM_AT(step_tensor_params, p->tensors, position);
    const uint32_t first_segment =
        position ? KB_PARAM_AT(step_tensor_params, p->tensors, position - 1).segment_end : 0;
    const int64_t length = (int64_t)tensor->segment_tiles * GPU_TILE;
    const int64_t start = (segment - first_segment) * length;
    const int64_t end = min_i64(start + length, tensor->count);
    s->key = p->round_randomly ? rounding_key(p->seed, step, p->first_position + position) : 0;
    s->step_size = s->constants.lr;
    s->p_squares = 0.0F;
    s->u_squares = 0.0F;
    if (!s->plain && p->norms && p->first_pass == STEP_PASS_UPDATE) {
        for (uint32_t i = first_segment + thread_id(); i < tensor->segment_end; i += GPU_GROUP) {
            s->p_squares += p->norms[2 * i];
            s->u_squares += p->norms[2 * i + 1];
        }
        finish_norms(p, s, segment, scratch);
    }
    const bool quick = KB_ORDINARY_IS_FASTER && s->plain && may_be_ordinary(p, tensor);
    const uint32_t last_pass = s->plain ? STEP_PASS_UPDATE : p->last_pass;
    KB_NO_UNROLL
    for (uint32_t pass = s->plain ? STEP_PASS_UPDATE : p->first_pass; pass <= last_pass; pass++) {
        s->measuring = pass == STEP_PASS_MEASURE;
        KB_NO_UNROLL
        for (int64_t tile = start; tile < end; tile += GPU_TILE) {
            if (kind == STEP_STATE32)
                step_tile32(p, s, tensor, tile);
            else if (!(quick && tile + GPU_TILE <= end &&
                       step_ordinary_tile(p, &s->constants, s->dtype, tensor, tile, tables,
                                          scratch)))
                step_tile8(p, s, tensor, tile, tables, scratch);
        }
        if (s->measuring)
            finish_norms(p, s, segment, scratch);
    }
}

KB_FN void step_tensors(const step_params *p, int kind, int dtype, KB_LOCAL state_tables *tables,
                        KB_LOCAL uint32_t *scratch) {
    stepper s;
    s.constants = p->constants;
    s.plain = kind == STEP_ADAM8;
    s.rule = s.plain ? RULE_ADAM : p->constants.rule;
    s.dtype = dtype;
    if (s.plain)
        s.constants.skip_zeros = 0;
    if (kind != STEP_STATE32) {
        const uint32_t as_signed = thread_id() ^ CODE_TABLE_SIZE / 2;
        tables->values1[as_signed] = p->codebook1.table->values[thread_id()];
        share_search_table(&p->codebook1, tables->search1);
        if (rule_has_v(s.rule)) {
            tables->values2[as_signed] = p->codebook2.table->values[thread_id()];
            share_search_table(&p->codebook2, tables->search2);
        }
        group_barrier();
    }
    /* Consecutive segments, so that a group searches the list only once. */
    const uint32_t share = p->segments / group_count();
    const uint32_t longer = p->segments % group_count();
    const uint32_t first = group_id() * share + (group_id() < longer ? group_id() : longer);
    const uint32_t end = first + share + (group_id() < longer ? 1 : 0);
    uint32_t position = find_tensor(p, first);
    wait_for_inputs();
    const int64_t step = p->device_step ? *p->device_step : p->step;
    if (p->device_step)
        step_set_time(&s.constants, p->beta1, p->beta2, step);
    if (p->device_lr)
        step_set_lr(&s.constants, *p->device_lr);
    for (uint32_t segment = first; segment < end; segment++) {
        while (KB_PARAM_AT(step_tensor_params, p->tensors, position).segment_end <= segment)
            position++;
        step_segment(p, &s, kind, position, segment, step, tables, scratch);
    }
}

KB_KERNEL_EACH_DTYPE(adam8, step_params, GPU_ADAM8_RESIDENT, KB_SHARED state_tables tables;
                     KB_SHARED uint32_t scratch[REDUCE_SCRATCH];
                     step_tensors(KB_PARAMS, STEP_ADAM8, dtype, &tables, scratch);)

KB_KERNEL(step8, step_params, GPU_STEP_RESIDENT) {
    KB_SHARED state_tables tables;
    KB_SHARED uint32_t scratch[REDUCE_SCRATCH];
    step_tensors(KB_PARAMS, STEP_STATE8, p.dtype, &tables, scratch);
}

KB_KERNEL(step32, step_params, GPU_STEP_RESIDENT) {
    KB_SHARED uint32_t scratch[REDUCE_SCRATCH];
    step_tensors(KB_PARAMS, STEP_STATE32, p.dtype, 0, scratch);
}
