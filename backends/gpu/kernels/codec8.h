/* 8-bit blockwise quantize and dequantize, and the second level of nested scales.
 *
 * Blocks that are a power of two are quantized in one pass, a run of 16 values per thread, with one
 * table load per value. Other sizes take the plain `_any` kernels. */
#include "backends/gpu/kernels/encode8.h"
#include "backends/gpu/kernels/reduce.h"

typedef struct {
    uint32_t table[CODE_TABLE_BUCKETS];
    uint32_t scratch[GPU_TEAMS];
} quantize8_shared;

KB_FN void start_quantize8(const codec8_params *p, KB_LOCAL quantize8_shared *shared) {
    share_search_table(&p->codebook, shared->table);
    group_barrier();
    wait_for_inputs();
}

/* Subtracts the offset, and returns a bit for each scale that is not finite and now counts as 0. */
KB_FN uint32_t center_scales(float *run, int valid, float offset) {
    uint32_t nonfinite = 0;
    KB_UNROLL
    for (int i = 0; i < GPU_RUN; i++) {
        nonfinite |= f32_is_finite(run[i]) ? 0U : 1U << i;
        run[i] = i < valid && f32_is_finite(run[i]) ? run[i] - offset : 0.0F;
    }
    return nonfinite;
}

KB_FN void quantize8(const codec8_params *p, int dtype, bool nesting,
                     KB_LOCAL quantize8_shared *shared) {
    start_quantize8(p, shared);
    const uint32_t width = (1U << p->block_shift) / GPU_RUN;
    const int64_t stride = (int64_t)group_count() * GPU_TILE;
    int64_t index = (int64_t)group_id() * GPU_TILE + thread_id() * GPU_RUN;
    int next_valid = valid_part(p->count - index, GPU_RUN);
    raw16 next = load_raw16(dtype, p->values, index, next_valid);
    for (; index - thread_id() * GPU_RUN < p->count; index += stride) {
        const int valid = next_valid;
        float run[GPU_RUN];
        unpack16(dtype, next, run);
        /* The next tile is on its way while this one is searched. */
        next_valid = valid_part(p->count - index - stride, GPU_RUN);
        next = load_raw16(dtype, p->values, index + stride, next_valid);
        const uint32_t nonfinite = nesting ? center_scales(run, valid, *p->offset) : 0;
        const float absmax = reduce_absmax(run, width, shared->scratch);
        if (valid && (thread_id() & (width - 1)) == 0)
            p->absmax[index >> p->block_shift] = absmax;
        const uint32_t zeros = p->codebook.search.zero_code * 0x01010101U;
        u32x4 packed = make_chunk(zeros, zeros, zeros, zeros);
        if (f32_is_finite(absmax)) {
            uint32_t codes[GPU_RUN];
            find_run_codes(&p->codebook, SEARCH_ANY, shared->table, run, absmax, codes);
            KB_UNROLL
            for (int i = 0; i < GPU_RUN; i++)
                codes[i] = nonfinite >> i & 1U ? NESTED_NONFINITE_CODE : codes[i];
            packed = pack_run(codes);
        }
        store_chunk(p->codes + index, valid, packed);
    }
}

KB_KERNEL_EACH_DTYPE(quantize8, codec8_params, GPU_CODEC_RESIDENT,
                     KB_SHARED quantize8_shared shared;
                     quantize8(&p, dtype, false, &shared);)

/* `absmax` may be the one input value itself: it is written after every thread has read. */
KB_KERNEL(nest_scales, codec8_params, GPU_CODEC_RESIDENT) {
    KB_SHARED quantize8_shared shared;
    quantize8(&p, GPU_F32, true, &shared);
}

KB_KERNEL(quantize8_any, codec8_params, GPU_CODEC_RESIDENT) {
    KB_SHARED quantize8_shared shared;
    start_quantize8(&p, &shared);
    const uint32_t lane = thread_id() & (p.team - 1);
    const int64_t per_group = GPU_GROUP / p.team;
    const int64_t blocks = (p.count - 1) / p.block_size + 1;
    for (int64_t first = group_id() * per_group; first < blocks;
         first += group_count() * per_group) {
        const int64_t block = first + thread_id() / p.team;
        const int64_t start = block < blocks ? block * p.block_size : p.count;
        const int64_t end = start + min_i64(p.block_size, p.count - start);
        uint32_t largest = 0;
        for (int64_t i = start + lane; i < end; i += p.team)
            largest = max_u32(largest, f32_magnitude_bits(load_value(p.dtype, p.values, i)));
        const float absmax = absmax_from_bits(reduce(REDUCE_MAX, largest, p.team, shared.scratch));
        if (block < blocks && lane == 0)
            p.absmax[block] = absmax;
        const block_scaling scaling = block_scaling_for(absmax, 1.0F);
        for (int64_t i = start + lane; i < end; i += p.team) {
            const float value = f32_is_finite(absmax) ? load_value(p.dtype, p.values, i) : 0.0F;
            p.codes[i] =
                (uint8_t)find_code(&p.codebook, shared.table, block_normalize(scaling, value));
        }
    }
}

KB_FN void dequantize8(const codec8_params *p, int dtype, KB_LOCAL float *values) {
    enum { STEP = 8 * GPU_GROUP, STEPS = GPU_DECODE_TILE / STEP };
    values[thread_id()] = p->codebook.table->values[thread_id()];
    group_barrier();
    wait_for_inputs();
    const int64_t stride = (int64_t)group_count() * GPU_DECODE_TILE;
    for (int64_t tile = (int64_t)group_id() * GPU_DECODE_TILE; tile < p->count; tile += stride) {
        const int64_t start = tile + 8 * thread_id();
        const int remaining = valid_part(p->count - start, GPU_DECODE_TILE);
        uint64_t words[STEPS];
        float scales[STEPS];
        KB_UNROLL
        for (int i = 0; i < STEPS; i++) {
            const int64_t index = start + i * STEP;
            words[i] = load_word(p->codes + index, remaining - i * STEP, 8);
            scales[i] = remaining > i * STEP ? p->absmax[index >> p->block_shift] : 0.0F;
        }
        KB_UNROLL
        for (int i = 0; i < STEPS; i++) {
            float out[8];
            KB_UNROLL
            for (int j = 0; j < 8; j++)
                out[j] = values[(uint32_t)(words[i] >> (8 * j)) & 0xffU] * scales[i];
            store8(dtype, p->values, start + i * STEP, remaining - i * STEP, out);
        }
    }
}

KB_KERNEL_EACH_DTYPE(dequantize8, codec8_params, GPU_CODEC_RESIDENT,
                     KB_SHARED float values[CODE_TABLE_SIZE];
                     dequantize8(&p, dtype, values);)

KB_KERNEL(dequantize8_any, codec8_params, GPU_CODEC_RESIDENT) {
    wait_for_inputs();
    const int64_t stride = (int64_t)group_count() * GPU_GROUP;
    for (int64_t i = (int64_t)group_id() * GPU_GROUP + thread_id(); i < p.count; i += stride)
        store_value(p.dtype, p.values, i,
                    p.codebook.table->values[p.codes[i]] * p.absmax[i / p.block_size]);
}
