/* 4-bit quantize and dequantize, and the sum behind the nested offset.
 *
 * Quantize: a thread holds a run of 16 values in registers from the absmax to the codes, so the
 * input is read once. One fused multiply-add picks a bucket with a single threshold, instead of a
 * search. Dequantize: a thread turns four bytes into one 16-byte store, four times over. */
#include "backends/gpu/kernels/packed.h"
#include "backends/gpu/kernels/reduce.h"

/* Adding this leaves a small number, rounded, in the low bits of a float. */
#define ROUNDING_BIAS 0x1p23F

typedef struct {
    float threshold[RANK_BUCKETS];
    uint32_t rank[RANK_BUCKETS];
    uint32_t scratch[GPU_TEAMS];
} quantize4_shared;

KB_FN uint32_t thresholds_exceeded(KB_LOCAL const quantize4_shared *shared, float value) {
    const float biased =
        f32_fma(value, RANK_BUCKETS_PER_UNIT, ROUNDING_BIAS + RANK_BUCKETS_PER_UNIT);
    const uint32_t bucket = f32_bits(biased) - f32_bits(ROUNDING_BIAS);
    return shared->rank[bucket] + (value > shared->threshold[bucket] ? 1U : 0U);
}

KB_FN uint32_t encode_nibbles(const quantize4_params *p, KB_LOCAL const quantize4_shared *shared,
                              bool has_sign_bit, block_scaling scaling, const float *values) {
    uint32_t word = 0;
    KB_UNROLL
    for (int i = 0; i < 8; i++) {
        const float value = block_normalize(scaling, values[i]);
        uint32_t code;
        if (has_sign_bit) {
            const float magnitude = f32_from_bits(f32_magnitude_bits(value));
            code = p->codes_by_rank >> (4 * thresholds_exceeded(shared, magnitude)) & 7U;
            code += value < 0.0F ? CODE4_SIGN : 0U;
        } else {
            code = thresholds_exceeded(shared, value);
        }
        word += code << (4 * (i ^ 1));
    }
    return word;
}

KB_FN uint64_t encode_run4(const quantize4_params *p, KB_LOCAL const quantize4_shared *shared,
                           bool has_sign_bit, float absmax, const float *run) {
    if (!f32_is_finite(absmax))
        return p->zero_code * (uint64_t)0x1111111111111111UL;
    const block_scaling scaling = block_scaling_for(absmax, 1.0F);
    return encode_nibbles(p, shared, has_sign_bit, scaling, run) |
           (uint64_t)encode_nibbles(p, shared, has_sign_bit, scaling, run + 8) << 32;
}

KB_FN void quantize4(const quantize4_params *p, int dtype, KB_LOCAL quantize4_shared *shared) {
    if (thread_id() < RANK_BUCKETS) {
        shared->threshold[thread_id()] = KB_PARAM_AT(float, p->threshold, thread_id());
        shared->rank[thread_id()] = KB_PARAM_AT(uint32_t, p->rank, thread_id());
    }
    group_barrier();
    wait_for_inputs();
    const uint32_t width = (1U << p->block_shift) / GPU_RUN;
    const int64_t stride = (int64_t)group_count() * GPU_TILE;
    for (int64_t tile = (int64_t)group_id() * GPU_TILE; tile < p->count; tile += stride) {
        const int64_t index = tile + thread_id() * GPU_RUN;
        const int valid = valid_part(p->count - index, GPU_RUN);
        float run[GPU_RUN];
        load16(dtype, p->input, index, valid, run);
        const float absmax = reduce_absmax(run, width, shared->scratch);
        if (p->absmax && valid && (thread_id() & (width - 1)) == 0)
            p->absmax[index >> p->block_shift] = absmax;
        if (p->codes) {
            const uint64_t word = p->has_sign_bit ? encode_run4(p, shared, true, absmax, run)
                                                  : encode_run4(p, shared, false, absmax, run);
            store_word(p->codes + (index >> 1), (valid + 1) / 2, word);
        }
    }
}

KB_KERNEL_EACH_DTYPE(quantize4, quantize4_params, GPU_CODEC_RESIDENT,
                     KB_SHARED quantize4_shared shared;
                     quantize4(KB_PARAMS, dtype, &shared);)

#define DECODE_STEP (8 * GPU_GROUP)
#define DECODE_STEPS (GPU_DECODE_TILE / DECODE_STEP)

/* The word of codes that a thread decodes. Eight f32 values take two stores, and each would fill
 * only half of a 32-byte sector. So two neighbours share two words, and each takes a half of both.
 */
KB_FN uint32_t word_to_decode(int dtype, KB_GLOBAL const uint32_t *words, int64_t word) {
    if (dtype != GPU_F32)
        return words[word];
    const uint32_t shift = 16 * (thread_id() & 1);
    const int64_t pair = word - (thread_id() & 1);
    return (words[pair] >> shift & 0xffff) | words[pair + 1] >> shift << 16;
}

KB_FN void store_decoded(int dtype, KB_GLOBAL void *output, int64_t index, const float *v) {
    if (dtype != GPU_F32) {
        store8(dtype, output, index, 8, v);
        return;
    }
    KB_GLOBAL float *at = (KB_GLOBAL float *)output + index - 4 * (int64_t)(thread_id() & 1);
    KB_UNROLL
    for (int i = 0; i < 8; i += 4)
        store_chunk(
            (KB_GLOBAL uint8_t *)(at + 2 * i), 16,
            make_chunk(f32_bits(v[i]), f32_bits(v[i + 1]), f32_bits(v[i + 2]), f32_bits(v[i + 3])));
}

KB_FN void dequantize4(const dequantize4_params *p, int dtype, KB_LOCAL float *values) {
    const weight_params *weight = &p->weight;
    share_code_values(weight, values);
    wait_for_inputs();
    const float offset = weight_offset(weight);
    const bool regular =
        (p->first & (dtype == GPU_F32 ? 15 : 7)) == 0 && is_aligned(weight->codes, 4);
    const int64_t stride = (int64_t)group_count() * GPU_DECODE_TILE;
    for (int64_t tile = (int64_t)group_id() * GPU_DECODE_TILE; tile < p->count; tile += stride) {
        const int64_t start = tile + 8 * thread_id();
        float out[8];
        if (regular && tile + GPU_DECODE_TILE <= p->count) {
            uint32_t words[DECODE_STEPS];
            float scales[DECODE_STEPS];
            KB_UNROLL
            for (int i = 0; i < DECODE_STEPS; i++) {
                const int64_t index = p->first + start + i * DECODE_STEP;
                words[i] =
                    word_to_decode(dtype, (KB_GLOBAL const uint32_t *)weight->codes, index >> 3);
            }
            KB_UNROLL
            for (int i = 0; i < DECODE_STEPS; i++) {
                const int64_t index = p->first + start + i * DECODE_STEP;
                scales[i] = weight_scale(weight, offset, index >> weight->block_shift);
            }
            KB_UNROLL
            for (int i = 0; i < DECODE_STEPS; i++) {
                scale_nibbles(weight, values, words[i], scales[i], out);
                store_decoded(dtype, p->output, start + i * DECODE_STEP, out);
            }
        } else {
            KB_NO_UNROLL
            for (int i = 0; i < DECODE_STEPS; i++) {
                const int64_t at = start + i * DECODE_STEP;
                const int valid = valid_part(p->count - at, 8);
                decode_run4(weight, values, offset, p->first + at, valid, out);
                store8(dtype, p->output, at, valid, out);
            }
        }
    }
}

KB_KERNEL_EACH_DTYPE(dequantize4, dequantize4_params, GPU_CODEC_RESIDENT,
                     KB_SHARED float values[16];
                     dequantize4(KB_PARAMS, dtype, values);)

/* A whole tile, whose runs are aligned and each lie in one block. `column` is this thread's first,
 * counted from the start of `row`, so it may lie in a later row. */
KB_FN void decode_packed_tile(const dequantize4_params *p, int dtype, KB_LOCAL const float *values,
                              int64_t start, int64_t row, uint32_t column) {
    const weight_params *weight = &p->weight;
    const bool bytes = has_byte_codes(weight);
    uint64_t words[DECODE_STEPS];
    int64_t rows[DECODE_STEPS];
    uint32_t blocks[DECODE_STEPS];
    KB_UNROLL
    for (int i = 0; i < DECODE_STEPS; i++) {
        const int64_t run = (p->first + start + i * DECODE_STEP) >> 3;
        words[i] = bytes ? ((KB_GLOBAL const uint64_t *)weight->codes)[run]
                         : ((KB_GLOBAL const uint32_t *)weight->codes)[run];
        const uint32_t at = column + i * DECODE_STEP;
        rows[i] = row + at / weight->row_length;
        blocks[i] = block_of_run(weight, at % weight->row_length);
    }
    block_scale scales[DECODE_STEPS];
    load_block_scales(weight, DECODE_STEPS, rows, blocks, scales);
    KB_UNROLL
    for (int i = 0; i < DECODE_STEPS; i++) {
        float out[8];
        decode_packed(weight, values, bytes, (uint32_t)words[i], (uint32_t)(words[i] >> 32),
                      scales[i], out);
        store8(dtype, p->output, start + i * DECODE_STEP, 8, out);
    }
}

KB_FN void dequantize4_packed(const dequantize4_params *p, int dtype, KB_LOCAL float *values) {
    const weight_params *weight = &p->weight;
    share_code_values(weight, values);
    wait_for_inputs();
    const uint32_t length = weight->row_length;
    const bool regular = ((p->first | length) & 7) == 0 && weight->exact_reciprocal &&
                         is_aligned(weight->codes, has_byte_codes(weight) ? 8 : 4);
    const int64_t stride = (int64_t)group_count() * GPU_DECODE_TILE;
    for (int64_t tile = (int64_t)group_id() * GPU_DECODE_TILE; tile < p->count; tile += stride) {
        const int64_t start = tile + 8 * thread_id();
        const int64_t row = (int64_t)((uint64_t)(p->first + tile) / length);
        const uint32_t column = (uint32_t)(p->first + start - row * length);
        if (regular && tile + GPU_DECODE_TILE <= p->count) {
            decode_packed_tile(p, dtype, values, start, row, column);
            continue;
        }
        KB_NO_UNROLL
        for (int i = 0; i < DECODE_STEPS; i++) {
            const uint32_t at = column + i * DECODE_STEP;
            const int valid = valid_part(p->count - start - i * DECODE_STEP, 8);
            float out[8];
            decode_packed_run(weight, values, row + at / length, at % length, valid, out);
            store8(dtype, p->output, start + i * DECODE_STEP, valid, out);
        }
    }
}

KB_KERNEL_EACH_DTYPE(dequantize4_packed, dequantize4_params, GPU_CODEC_RESIDENT,
                     KB_SHARED float values[16];
                     dequantize4_packed(KB_PARAMS, dtype, values);)

/* The limbs of an absmax_sum, and then its count. */
#define SUM_WORDS (ABSMAX_LIMBS + 1)
#define SUM_BATCH 8

typedef struct {
    uint64_t of_thread[SUM_WORDS][GPU_GROUP];
    absmax_sum total;
} absmax_sum_shared;

KB_FN void sum_thread_share(const absmax_sum_params *p, KB_LOCAL absmax_sum_shared *shared) {
    const uint32_t thread = thread_id();
    for (int word = 0; word < ABSMAX_LIMBS; word++)
        shared->of_thread[word][thread] = 0;
    uint64_t finite = 0;
    const int64_t stride = (int64_t)group_count() * GPU_GROUP * SUM_BATCH;
    for (int64_t at = ((int64_t)group_id() * GPU_GROUP + thread) * SUM_BATCH; at < p->count;
         at += stride) {
        const int valid = valid_part(p->count - at, SUM_BATCH);
        float values[SUM_BATCH];
        load8(GPU_F32, p->absmax, at, valid, values);
        KB_UNROLL
        for (int i = 0; i < SUM_BATCH; i++) {
            if (i < valid && f32_is_finite(values[i])) {
                const absmax_term term = absmax_term_of(values[i]);
                shared->of_thread[term.limb][thread] += term.low;
                shared->of_thread[term.limb + 1][thread] += term.high;
                finite++;
            }
        }
    }
    for (int64_t i = thread; i < p->partial_count; i += GPU_GROUP) {
        KB_UNROLL
        for (int word = 0; word < ABSMAX_LIMBS; word++)
            shared->of_thread[word][thread] += p->partials[i].limb[word];
        finite += p->partials[i].finite;
    }
    shared->of_thread[ABSMAX_LIMBS][thread] = finite;
}

KB_KERNEL(absmax_sum, absmax_sum_params, 1) {
    KB_SHARED absmax_sum_shared shared;
    wait_for_inputs();
    sum_thread_share(&p, &shared);
    group_barrier();
    const uint32_t word = thread_id() / GPU_TEAM;
    const uint32_t lane = thread_id() % GPU_TEAM;
    if (word < SUM_WORDS) {
        uint64_t sum = 0;
        for (uint32_t i = lane; i < GPU_GROUP; i += GPU_TEAM)
            sum += shared.of_thread[word][i];
        shared.of_thread[word][lane] = sum;
    }
    group_barrier();
    if (thread_id() < SUM_WORDS) {
        uint64_t sum = 0;
        for (uint32_t i = 0; i < GPU_TEAM; i++)
            sum += shared.of_thread[thread_id()][i];
        ((KB_LOCAL uint64_t *)&shared.total)[thread_id()] = sum;
        if (p.partials_out)
            ((KB_GLOBAL uint64_t *)(p.partials_out + group_id()))[thread_id()] = sum;
    }
    group_barrier();
    if (thread_id() == 0 && !p.partials_out) {
        if (p.nonfinite)
            *p.nonfinite = p.blocks - (int64_t)shared.total.finite;
        if (p.mean)
            *p.mean = absmax_sum_take_mean(&shared.total);
    }
}
