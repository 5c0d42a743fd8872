/* Decoding 4-bit weights with any traits, eight values at a time from any index. */
#ifndef KBIT_GPU_WEIGHT4_H
#define KBIT_GPU_WEIGHT4_H

#include "backends/gpu/kernels/access.h"

#define NESTED_BLOCK_SHIFT 8

KB_FN float weight_offset(const weight_params *weight) {
    return weight->device_offset ? *weight->device_offset : weight->offset;
}

KB_FN float weight_scale(const weight_params *weight, float offset, int64_t block) {
    if (weight->absmax)
        return weight->absmax[block];
    const int64_t nested = block >> NESTED_BLOCK_SHIFT;
    return nested_scale(weight->nested_values[weight->scale_codes[block]],
                        weight->nested_absmax ? weight->nested_absmax[nested] : 1.0F,
                        weight->nested_offsets ? weight->nested_offsets[nested] : offset);
}

/* Copies the 16 code values to `values`, where lanes can index them without conflict. */
KB_FN void share_code_values(const weight_params *weight, KB_LOCAL float *values) {
    if (thread_id() < 16)
        values[thread_id()] = KB_PARAM_AT(float, weight->values, thread_id());
    group_barrier();
}

/* Eight stored codes, with the first of each byte in its high nibble. */
KB_FN uint32_t high_nibble_first(const weight_params *weight, uint32_t word) {
    const uint32_t shift = weight->traits & TRAIT_LOW_NIBBLE_FIRST ? 4 : 0;
    return (word >> shift & 0x0f0f0f0fU) | (word << shift & 0xf0f0f0f0U);
}

/* The first value is the high nibble of the lowest byte. */
KB_FN uint32_t nibble(uint32_t word, int i) {
    return word >> (4 * (i ^ 1)) & 15U;
}

KB_FN void scale_nibbles(const weight_params *weight, KB_LOCAL const float *values, uint32_t stored,
                         float scale, float *out) {
    const uint32_t word = high_nibble_first(weight, stored);
    KB_UNROLL
    for (int i = 0; i < 8; i++)
        out[i] = values[nibble(word, i)] * scale;
}

/* The same as scale_nibbles in fewer instructions, for kernels that little else holds up. A
 * rotation makes each byte the offset of one of its codes in `values`. */
KB_FN void look_up_nibbles(const weight_params *weight, KB_LOCAL const float *values,
                           uint32_t stored, float scale, float *out) {
    const uint32_t turn = weight->traits & TRAIT_LOW_NIBBLE_FIRST ? 30 : 2;
    const uint32_t even = (stored >> turn | stored << (-turn & 31)) & 0x3c3c3c3cU;
    const uint32_t odd = (stored << turn | stored >> (-turn & 31)) & 0x3c3c3c3cU;
    KB_UNROLL
    for (int i = 0; i < 8; i++) {
        const uint32_t offset = KB_BYTE(i % 2 ? odd : even, i / 2);
        out[i] = *(KB_LOCAL const float *)((KB_LOCAL const uint8_t *)values + offset) * scale;
    }
}

/* Values past `valid` are zero. */
KB_FN void decode_run4(const weight_params *weight, KB_LOCAL const float *values, float offset,
                       int64_t index, int valid, float *out) {
    const int64_t block = index >> weight->block_shift;
    if (valid >= 8 && (index & 7) == 0) {
        const uint32_t word = (uint32_t)load_word(weight->codes + (index >> 1), 4, 4);
        scale_nibbles(weight, values, word, weight_scale(weight, offset, block), out);
        return;
    }
    /* The run may start inside a byte and end in the next block. */
    const int odd = (int)(index & 1);
    const int flip = weight->traits & TRAIT_LOW_NIBBLE_FIRST ? 0 : 1;
    const int count = valid < 8 ? valid : 8;
    const int in_block = (int)(((block + 1) << weight->block_shift) - index);
    const int bytes = count > 0 ? (odd + count + 1) / 2 : 0;
    const uint64_t word = load_word(weight->codes + (index >> 1), bytes, 8);
    const float scale = count > 0 ? weight_scale(weight, offset, block) : 0.0F;
    const float next_scale = count > in_block ? weight_scale(weight, offset, block + 1) : 0.0F;
    KB_UNROLL
    for (int i = 0; i < 8; i++) {
        const float value = values[word >> (4 * ((i + odd) ^ flip)) & 15U];
        out[i] = i < count ? value * (i < in_block ? scale : next_scale) : 0.0F;
    }
}

#endif
