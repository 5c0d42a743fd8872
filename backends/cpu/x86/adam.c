/* Adam on a block of 8-bit state, in the order of operations of step_update and code_by_bucket.
 * Table look-ups keep the load units busy and little else, so the arithmetic, the divisions and
 * the prefetches are spread among them. */
#include CPU_VECTOR_HEADER
#include "backends/cpu/x86/x86.h"

enum { AHEAD_VALUES = 2 * KBIT_STATE_BLOCK, LINE_FLOATS = CACHE_LINE / sizeof(float) };

/* With AVX-512 the buckets are found a group ahead, while the divisions take their time. AVX2 has
 * too few registers for that, and finds them all first. */
enum { BUCKETS_AHEAD = LANES == LINE_FLOATS ? CODE_GROUP : KBIT_STATE_BLOCK };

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

/* A factor that is nearly always 1 gets a pass of its own, into memory that is not yet in use. */
CPU_INLINE const float *scaled(void *spare, const float *values, float factor) {
    if (factor == 1.0F)
        return values;
    for (int64_t at = 0; at < KBIT_STATE_BLOCK; at += LANES)
        v_store(spare, KBIT_F32, at, v_load(values, KBIT_F32, at) * factor);
    return spare;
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
    const float *grad = scaled(m->addends, block->grad, c->gnorm_scale);
    for (int64_t at = 0; at < KBIT_STATE_BLOCK; at += LANES) {
        prefetch_floats(block->grad + at);
        const vf g = v_load(grad, KBIT_F32, at);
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

/* What takes the values of m or v to buckets. */
typedef struct {
    const float *values;
    float factor;
    uint32_t limit; /* the bits, nearest to zero, of a normalized value that keeps its sign */
    code_search search;
} normalizer;

/* Each boosted value is read before its addend takes its place. */
CPU_INLINE normalizer normalizer_for(moment *state, const code_table *table, uint32_t limit) {
    const block_scaling scaling = block_scaling_for(state->absmax, 1.0F);
    return (normalizer){scaled(state->addends, state->values, scaling.boost), scaling.factor, limit,
                        table->search};
}

/* keep_negative: adding 0 clears the sign of -0, and the maximum as integers then moves only
 * negative values, away from zero. */
CPU_INLINE void find_mean_buckets(const normalizer *n, moment *m, int64_t first) {
    UNROLLED_FOR (int64_t i = 0; i < CODE_GROUP; i += LANES) {
        const vf normal =
            v_fma(v_load(n->values, KBIT_F32, first + i), X86(set1_ps)(n->factor), (vf){0});
        const vi bits = v_max((vi)normal, (vi)v_splat(n->limit));
        const vu magnitude = v_max_words((vu)bits & F32_MAGNITUDE, v_splat(n->search.smallest));
        note_buckets(m, first + i, n->search, magnitude - n->search.smallest, (vu)(bits >> 31));
    }
}

/* keep_positive: the negated bits of a square are 0 for 0, and otherwise above every bucket. */
CPU_INLINE void find_square_buckets(const normalizer *n, moment *v, int64_t first) {
    UNROLLED_FOR (int64_t i = 0; i < CODE_GROUP; i += LANES) {
        const vf square = v_load(n->values, KBIT_F32, first + i);
        const vu above =
            v_max_words((vu)(square * n->factor), v_splat(n->limit)) - n->search.smallest;
        note_buckets(v, first + i, n->search, v_min_words(above, -(vu)square), v_splat(0));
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
    if (!f32_is_finite(m.absmax) || !f32_is_finite(v.absmax))
        return false;
    *block.m.absmax = m.absmax;
    *block.v.absmax = v.absmax;
    const normalizer m_normal = normalizer_for(&m, block.m.table, f32_bits(limit));
    const normalizer v_normal = normalizer_for(&v, block.v.table, f32_bits(square_limit) + 1);
    _Static_assert((int)CODE_GROUP == 2 * LINE_FLOATS, "two lines of parameters make a group");
    for (int64_t at = 0; at < BUCKETS_AHEAD; at += CODE_GROUP) {
        find_mean_buckets(&m_normal, &m, at);
        find_square_buckets(&v_normal, &v, at);
    }
    for (int64_t at = 0; at < KBIT_STATE_BLOCK; at += CODE_GROUP) {
        const bool has_next = at + BUCKETS_AHEAD < KBIT_STATE_BLOCK;
        move_line(&c, &block, &m, &v, at);
        encode_group(block.m, m_normal.search.shift, &m, at);
        if (has_next)
            find_mean_buckets(&m_normal, &m, at + BUCKETS_AHEAD);
        move_line(&c, &block, &m, &v, at + LINE_FLOATS);
        encode_group(block.v, v_normal.search.shift, &v, at);
        if (has_next)
            find_square_buckets(&v_normal, &v, at + BUCKETS_AHEAD);
    }
    return true;
}

void TIERED(cpu_fill_adam)(cpu_kernels *kernels) {
    kernels->optimizer.adam8 = adam8;
}
