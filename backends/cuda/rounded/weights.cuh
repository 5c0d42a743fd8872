/* Weights as pairs of bf16 values, whose range needs no care, for the rotation. */
#ifndef KBIT_CUDA_ROUNDED_WEIGHTS_CUH
#define KBIT_CUDA_ROUNDED_WEIGHTS_CUH

#include "backends/cuda/rounded/params.h"
#include "backends/cuda/weights/byte_codes.cuh"
#include "backends/cuda/weights/pair_table.cuh"
#include "backends/gpu/kernels/packed.h"

static_assert(ROUND_FLAT == FLAT_NIBBLES && ROUND_NIBBLES == PACKED_NIBBLES &&
              ROUND_BYTES == PACKED_BYTES);

/* The scales of a pair of weights, and what their zero points add to the codes' values. */
struct pair_scale {
    uint32_t scales, shifts;
};

KB_FN pair_scale pair_scale_of(block_scale first, block_scale second) {
    return {pack_bf16(first.scale, second.scale), pack_bf16(-zero_of(first), -zero_of(second))};
}

/* The longest power of two, up to a rotation, along which every row has one scale. */
KB_FN int span_of(const weight_params &weight) {
    const int sizes = (weight.row_blocks > 1 ? weight.block_size : 0) | ROTATION;
    return sizes & -sizes;
}

/* Make it before the kernel waits for its inputs: it builds the table, with the whole block. */
template <int SOURCE> struct pair_decoder {
    const weight_params &weight;
    pair_lookup<GPU_BF16> look_up;

    static KB_MEMBER const pair_table &built_table(const weight_params &weight) {
        __shared__ pair_table table;
        table.build<GPU_BF16>(weight, blockDim.x);
        __syncthreads();
        return table;
    }

    KB_MEMBER explicit pair_decoder(const weight_params &w) : weight(w), look_up(built_table(w)) {}

    /* The two codes in that byte of the word. */
    KB_MEMBER uint32_t operator()(uint32_t word, int byte, pair_scale scale) const {
        uint32_t pair = look_up(word, byte_selector(byte));
        if constexpr (SOURCE == ROUND_NIBBLES)
            pair = add_pairs<GPU_BF16>(pair, scale.shifts);
        return multiply_pairs<GPU_BF16>(pair, scale.scales);
    }
};

template <> struct pair_decoder<ROUND_BYTES> {
    byte_decoder<GPU_BF16> decode;

    KB_MEMBER explicit pair_decoder(const weight_params &weight) : decode(weight) {}

    /* Those two of the words' eight bytes. */
    KB_MEMBER uint32_t operator()(uint32_t low, uint32_t high, int first, int second,
                                  pair_scale scale) const {
        return multiply_pairs<GPU_BF16>(decode(low, high, byte_pair_selector(first, second)),
                                        scale.scales);
    }
};

template <int SOURCE, int COUNT>
KB_FN void load_scales(const weight_params &weight, const int64_t (&rows)[COUNT],
                       const uint32_t (&blocks)[COUNT], block_scale (&scales)[COUNT]) {
    const auto load_flat = [&](float offset) {
        KB_UNROLL
        for (int i = 0; i < COUNT; i++)
            scales[i] = {weight_scale(&weight, offset, rows[i] * weight.row_blocks + blocks[i]),
                         INT4_ZERO};
    };
    /* With the tests outside the loop, all the loads start before the first is needed. */
    if (SOURCE != ROUND_FLAT)
        load_block_scales(&weight, COUNT, rows, blocks, scales);
    else if (weight.absmax)
        load_flat(0.0F);
    else
        load_flat(weight_offset(&weight));
}

#endif
