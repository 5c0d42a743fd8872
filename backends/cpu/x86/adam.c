/* Adam on a block of 8-bit state, in the order of operations of step_update and code_by_bucket.
 * Table look-ups keep the load units busy and little else, so the arithmetic, the divisions and
 * the prefetches are spread among them. */
#include CPU_VECTOR_HEADER
#include "backends/cpu/x86/x86.h"

enum { AHEAD_VALUES = 2 * KBIT_STATE_BLOCK, LINE_FLOATS = CACHE_LINE / sizeof(float) };

/* m or v, on its way from new values to codes. */
typedef struct {
    _Alignas(CACHE_LINE) float values[KBIT_STATE_BLOCK];
    uint32_t buckets[KBIT_STATE_BLOCK], addends[KBIT_STATE_BLOCK];
    float absmax;
} moment;

CPU_INLINE void prefetch_floats(const float *values) {
    prefetch_at(values, AHEAD_VALUES * (int64_t)sizeof *values);
}

/* With a count for each lane, which is faster than the shift that gcc picks for >>. */
CPU_INLINE vu shift_right(vu words, uint32_t count) {
    return (vu)X86(srlv_epi32)((vx)words, (vx)v_splat(count));
}

/* An absmax is NaN if a value is not finite, or if one of v has its sign set. */
CPU_INLINE void advance(const step_constants *c, const cpu_adam8_block *block, moment *m,
                        moment *v) {
    const float m_scale = *block->m.absmax;
    const float v_scale = *block->v.absmax;
    vu m_largest = {0};
    vu v_largest = {0};
    for (int64_t at = 0; at < KBIT_STATE_BLOCK; at += CACHE_LINE) {
        prefetch_at(block->m.codes + at, AHEAD_VALUES);
        prefetch_at(block->v.codes + at, AHEAD_VALUES);
    }
    for (int64_t at = 0; at < KBIT_STATE_BLOCK; at += LANES) {
        prefetch_floats(block->grad + at);
        const vf g = v_load(block->grad, KBIT_F32, at) * c->gnorm_scale;
        /* On AVX-512 the two look-ups keep different units busy. */
        const vf old_m = v_gather8(block->m.table->values, block->m.codes + at) * m_scale;
        const vf new_m = c->beta1 * old_m + c->rest1 * g;
        const vf old_v = v_look_up8(block->v.table->values, block->v.codes + at) * v_scale;
        const vf new_v = (vf)v_max_words((vu)(c->beta2 * old_v + c->rest2 * (g * g)),
                                         (vu)((c->m_weight * new_m) * new_m));
        v_store(m->values, KBIT_F32, at, new_m);
        v_store(v->values, KBIT_F32, at, new_v);
        m_largest = v_max_words(m_largest, (vu)new_m & F32_MAGNITUDE);
        v_largest = v_max_words(v_largest, (vu)new_v);
    }
    m->absmax = absmax_unless_idle(absmax_from_bits(v_largest_word(m_largest)),
                                   idle_block_for(c->m_decay, block->m.table->values[0], m_scale));
    v->absmax = absmax_from_bits(v_largest_word(v_largest));
}

CPU_INLINE void note_buckets(moment *state, int64_t at, code_search search, vu above, vu negative) {
    v_store_words(state->buckets + at,
                  shift_right(above, search.shift) + (negative & search.negative_start));
    v_store_words(state->addends + at, above ^ negative);
}

CPU_INLINE void find_buckets(const cpu_adam8_block *block, moment *m, moment *v) {
    const code_search m_search = block->m.table->search;
    const code_search v_search = block->v.table->search;
    const block_scaling m_scaling = block_scaling_for(m->absmax, 1.0F);
    const block_scaling v_scaling = block_scaling_for(v->absmax, 1.0F);
    const vi limit = (vi)v_splat(f32_bits(code_table_negative_limit(block->m.table)));
    const vu least_square = v_splat(f32_bits(code_table_positive_limit(block->v.table)) + 1);
    for (int64_t at = 0; at < KBIT_STATE_BLOCK; at += LANES) {
        /* keep_negative: adding 0 clears the sign of -0, and the maximum as integers then moves
         * only negative values, away from zero. */
        const vf boosted =
            v_fma(v_load(m->values, KBIT_F32, at), X86(set1_ps)(m_scaling.boost), (vf){0});
        const vi bits = v_max((vi)(boosted * m_scaling.factor), limit);
        const vu magnitude = v_max_words((vu)bits & F32_MAGNITUDE, v_splat(m_search.smallest));
        note_buckets(m, at, m_search, magnitude - m_search.smallest, (vu)(bits >> 31));
        const vf square = v_load(v->values, KBIT_F32, at);
        const vu above =
            v_max_words((vu)(square * v_scaling.factor), least_square) - v_search.smallest;
        note_buckets(v, at, v_search, above & (vu)((vi)square > 0), v_splat(0));
    }
}

CPU_INLINE void move_line(const step_constants *c, const cpu_adam8_block *block, const moment *m,
                          const moment *v, int64_t first) {
    prefetch_floats(block->p + first);
    UNROLLED_FOR (int64_t i = 0; i < LINE_FLOATS; i += LANES) {
        const int64_t at = first + i;
        const vf root = X86(sqrt_ps)(v_load(v->values, KBIT_F32, at) * c->correction2);
        const vf u = (v_load(m->values, KBIT_F32, at) * c->correction1) / (root + c->eps);
        v_store(block->p, KBIT_F32, at,
                v_load(block->p, KBIT_F32, at) * c->decay - block->rate * u);
    }
}

CPU_INLINE void encode_group(cpu_state8 out, uint32_t shift, const moment *state, int64_t first) {
    vu group[GROUP_VECTORS];
    UNROLLED_FOR (int64_t i = 0; i < GROUP_VECTORS; i++) {
        const int64_t at = first + i * LANES;
        const vu entry = (vu)v_gather((const float *)out.table->buckets, state->buckets + at);
        group[i] = shift_right(entry + v_load_words(state->addends + at), shift);
    }
    v_store_codes8(out.codes + first, group);
}

static bool adam8(const step_constants *constants, const cpu_adam8_block *given) {
    /* Copies, which no store can change, stay in registers. */
    const step_constants c = *constants;
    const cpu_adam8_block block = *given;
    const float limit = code_table_negative_limit(block.m.table);
    const float square_limit = code_table_positive_limit(block.v.table);
    if (!block.m.table->search.bucket_count || !block.v.table->search.bucket_count ||
        limit == 0.0F || square_limit == 0.0F)
        return false;
    moment m;
    moment v;
    advance(&c, &block, &m, &v);
    if (!f32_is_finite(m.absmax) || !f32_is_finite(v.absmax) ||
        (v.absmax > 0.0F && block_scaling_for(v.absmax, 1.0F).boost != 1.0F))
        return false;
    *block.m.absmax = m.absmax;
    *block.v.absmax = v.absmax;
    find_buckets(&block, &m, &v);
    const uint32_t m_shift = block.m.table->search.shift;
    const uint32_t v_shift = block.v.table->search.shift;
    _Static_assert((int)CODE_GROUP == 2 * LINE_FLOATS, "two lines of parameters make a group");
    for (int64_t at = 0; at < KBIT_STATE_BLOCK; at += CODE_GROUP) {
        move_line(&c, &block, &m, &v, at);
        encode_group(block.m, m_shift, &m, at);
        move_line(&c, &block, &m, &v, at + LINE_FLOATS);
        encode_group(block.v, v_shift, &v, at);
    }
    return true;
}

void TIERED(cpu_fill_adam)(cpu_kernels *kernels) {
    kernels->optimizer.adam8 = adam8;
}
