/* Finding 8-bit codes, with a copy of the codebook's search table in shared memory.
 *
 * It is code_by_bucket in half the integer instructions. A multiplication moves the exponents of
 * interest down to zero, so that smaller values become subnormal and need no clamp. Flipping the
 * magnitude of negative ones then gives a key that rises with the value, and indexes the table. */
#ifndef KBIT_GPU_ENCODE8_H
#define KBIT_GPU_ENCODE8_H

#include "backends/gpu/kernels/access.h"

/* Fills `table`, of CODE_TABLE_BUCKETS words, with the buckets or else the thresholds. The caller
 * adds the barrier. */
KB_FN void share_search_table(const codebook_params *codebook, KB_LOCAL uint32_t *table) {
    const uint32_t buckets = codebook->search.bucket_count;
    KB_GLOBAL const u32x4 *source = buckets ? (KB_GLOBAL const u32x4 *)codebook->table->buckets
                                            : (KB_GLOBAL const u32x4 *)codebook->table->thresholds;
    const uint32_t words = buckets ? buckets : CODE_TABLE_SIZE;
    KB_UNROLL
    for (uint32_t i = 0; i < CODE_TABLE_BUCKETS / 4; i += GPU_GROUP)
        if (4 * (i + thread_id()) < words)
            ((KB_LOCAL u32x4 *)table)[i + thread_id()] = source[i + thread_id()];
}

/* What a kernel knows of its values and their codebook when it is compiled. */
#define SEARCH_ANY 0
#define SEARCH_SIGNED 1   /* the codebook has buckets for both signs */
#define SEARCH_POSITIVE 2 /* it has buckets, and no value is negative */

/* `shifted` is the normalized value times to_key. */
KB_FN uint32_t code_by_key(const codebook_params *codebook, int search,
                           KB_LOCAL const uint32_t *table, float shifted) {
    int32_t key = (int32_t)f32_bits(shifted);
    if (search != SEARCH_POSITIVE)
        key ^= key >> 31 & (int32_t)F32_MAGNITUDE;
    if (search == SEARCH_ANY) {
        const int32_t lowest = -(codebook->negative_bytes << (codebook->search.shift - 2));
        key = key < lowest ? lowest : key;
    }
    /* In bytes, the address takes one instruction. */
    const int32_t offset = codebook->negative_bytes + 4 * (key >> codebook->search.shift);
    const uint32_t entry = *(KB_LOCAL const uint32_t *)((KB_LOCAL const uint8_t *)table + offset);
    return (entry + (uint32_t)key) >> codebook->search.shift;
}

KB_FN uint32_t find_code(const codebook_params *codebook, KB_LOCAL const uint32_t *table,
                         float value) {
    return codebook->search.bucket_count
               ? code_by_key(codebook, SEARCH_ANY, table, value * codebook->to_key)
               : code_by_bisection((KB_LOCAL const float *)table, value);
}

/* Boost, factor and to_key in two products: a boosted factor is so large that to_key leaves it
 * exact. */
typedef struct {
    float first, second;
} key_scaling;

KB_FN key_scaling key_scaling_for(const codebook_params *codebook, block_scaling scaling) {
    const bool boosted = scaling.boost != 1.0F;
    key_scaling keys;
    keys.first = boosted ? scaling.boost : scaling.factor;
    keys.second = boosted ? scaling.factor * codebook->to_key : codebook->to_key;
    return keys;
}

/* The codes of one run, whose block has that absmax. The values must be finite. */
KB_FN void find_run_codes(const codebook_params *codebook, int search,
                          KB_LOCAL const uint32_t *table, const float *run, float absmax,
                          uint32_t *codes) {
    const block_scaling scaling = block_scaling_for(absmax, 1.0F);
    if (search != SEARCH_ANY || codebook->search.bucket_count) {
        const key_scaling keys = key_scaling_for(codebook, scaling);
        KB_UNROLL
        for (int i = 0; i < GPU_RUN; i++) {
            const float value = search == SEARCH_POSITIVE ? __builtin_fabsf(run[i]) : run[i];
            codes[i] = code_by_key(codebook, search, table, (value * keys.first) * keys.second);
        }
    } else {
        KB_UNROLL
        for (int i = 0; i < GPU_RUN; i++)
            codes[i] =
                code_by_bisection((KB_LOCAL const float *)table, block_normalize(scaling, run[i]));
    }
}

KB_FN uint32_t pack_bytes(const uint32_t *bytes) {
    return bytes[0] + (bytes[1] << 8) + (bytes[2] << 16) + (bytes[3] << 24);
}

KB_FN u32x4 pack_run(const uint32_t *codes) {
    return make_chunk(pack_bytes(codes), pack_bytes(codes + 4), pack_bytes(codes + 8),
                      pack_bytes(codes + 12));
}

#endif
