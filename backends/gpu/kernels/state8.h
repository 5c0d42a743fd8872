/* An optimizer's 8-bit state. A thread keeps a run of 16 values, and a team is one block. */
#ifndef KBIT_GPU_STATE8_H
#define KBIT_GPU_STATE8_H

#include "backends/gpu/kernels/encode8.h"
#include "backends/gpu/kernels/reduce.h"

#define STATE_BLOCK (GPU_RUN * GPU_TEAM)

typedef struct {
    uint32_t search1[CODE_TABLE_BUCKETS], search2[CODE_TABLE_BUCKETS];
    float values1[CODE_TABLE_SIZE], values2[CODE_TABLE_SIZE];
} state_tables;

/* One run of one 8-bit state. */
typedef struct {
    KB_GLOBAL uint8_t *codes;
    KB_GLOBAL float *absmax;
    u32x4 old_codes;
    float old_absmax;
} state_run;

KB_FN state_run load_state_run(KB_GLOBAL void *codes, KB_GLOBAL float *absmax, int64_t index,
                               int64_t block, bool used, int valid) {
    state_run run;
    run.codes = (KB_GLOBAL uint8_t *)codes + index;
    run.absmax = absmax + block;
    run.old_codes = used ? load_chunk(run.codes, valid) : make_chunk(0, 0, 0, 0);
    run.old_absmax = used && valid ? *run.absmax : 0.0F;
    return run;
}

/* `values` is indexed by the code as a signed byte, so that one dot product makes the address. */
KB_FN float state_value(const state_run *run, KB_LOCAL const float *values, int i) {
    const int32_t offset = dot4(chunk_word(run->old_codes, i / 4), 4U << (8 * (i % 4)), 0);
    KB_LOCAL const uint8_t *middle = (KB_LOCAL const uint8_t *)(values + CODE_TABLE_SIZE / 2);
    return *(KB_LOCAL const float *)(middle + offset) * run->old_absmax;
}

KB_FN idle_block never_idle(void) {
    return no_code_limits().idle;
}

/* `values` is the codebook as state_value takes it. */
KB_FN idle_block idle_mean(const state_run *run, float decay, KB_LOCAL const float *values) {
    return idle_block_for(decay, values[CODE_TABLE_SIZE / 2], run->old_absmax);
}

/* Stores the new absmax of the block, and gives it. */
KB_FN float store_absmax(const state_run *run, idle_block idle, int valid, const float *values,
                         KB_LOCAL uint32_t *scratch) {
    float largest = 0.0F;
    KB_UNROLL
    for (int i = 0; i < GPU_RUN; i++)
        largest = __builtin_fmaxf(largest, __builtin_fabsf(values[i]));
    largest = f32_from_bits(reduce(REDUCE_MAX, f32_bits(largest), GPU_TEAM, scratch));
    const float absmax = absmax_unless_idle(largest, idle);
    if (valid && thread_id() % GPU_TEAM == 0)
        *run->absmax = absmax;
    return absmax;
}

KB_FN u32x4 encode_state_run(const codebook_params *codebook, int search,
                             KB_LOCAL const uint32_t *table, bool squares, const float *values,
                             float absmax) {
    uint32_t codes[GPU_RUN];
    find_run_codes(codebook, search, table, values, absmax, codes);
    KB_UNROLL
    for (int i = 0; i < GPU_RUN; i++)
        codes[i] = squares ? keep_positive(codes[i], values[i], codebook->search.first_positive)
                           : keep_negative(codes[i], values[i], codebook->search.last_negative);
    return pack_run(codes);
}

#endif
