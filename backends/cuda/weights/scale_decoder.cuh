/* The one decoder of scales. A kernel says which blocks it wants and where their scales go; only
 * this file knows how they are stored. */
#ifndef KBIT_CUDA_WEIGHTS_SCALE_DECODER_CUH
#define KBIT_CUDA_WEIGHTS_SCALE_DECODER_CUH

#include "backends/cuda/weights/pair_table.cuh"

/* What memory holds for one scale. */
struct stored_scale {
    uint32_t code; /* a byte, or the bits of an f32 */
    float factor, offset;
};

/* Make it once the weights may be read. */
struct scale_decoder {
    const weight_params &weight;
    const pair_table &table;
    float offset;

    KB_MEMBER scale_decoder(const weight_params &w, const pair_table &t)
        : weight(w), table(t), offset(weight_offset(&w)) {}

    /* For prefetching. The first level of storage has a byte or an f32 for each block. */
    static KB_MEMBER int bytes_each(const weight_params &weight) {
        return weight.absmax ? sizeof(float) : 1;
    }

    static KB_MEMBER const void *address(const weight_params &weight, int64_t block) {
        return weight.absmax ? (const void *)(weight.absmax + block) : weight.scale_codes + block;
    }

    static KB_MEMBER void prefetch_second_level(const weight_params &weight, int64_t block) {
        if (weight.nested_absmax)
            prefetch_line(weight.nested_absmax + (block >> NESTED_BLOCK_SHIFT));
        if (weight.nested_offsets)
            prefetch_line(weight.nested_offsets + (block >> NESTED_BLOCK_SHIFT));
    }

    /* These three let a kernel do other work while the loads are on their way. A stored scale
     * starts as `blank`, since `fetch` writes only what the format has. */
    KB_MEMBER stored_scale blank() const {
        return {0, 1.0F, offset};
    }

    template <int COUNT, class Block>
    KB_MEMBER void fetch(Block block, stored_scale (&stored)[COUNT]) const {
        const auto each = [&](auto load) {
            KB_UNROLL
            for (int i = 0; i < COUNT; i++)
                load(stored[i], block(i));
        };
        if (weight.absmax) {
            each([&](stored_scale &s, uint32_t at) { s.code = f32_bits(weight.absmax[at]); });
            return;
        }
        each([&](stored_scale &s, uint32_t at) { s.code = weight.scale_codes[at]; });
        if (weight.traits & TRAIT_BYTE_SCALES)
            return;
        each([&](stored_scale &s, uint32_t at) {
            s.factor = weight.nested_absmax[at >> NESTED_BLOCK_SHIFT];
        });
        if (weight.traits & TRAIT_NESTED_OFFSETS)
            each([&](stored_scale &s, uint32_t at) {
                s.offset = weight.nested_offsets[at >> NESTED_BLOCK_SHIFT];
            });
    }

    KB_MEMBER float finish(stored_scale stored) const {
        return weight.absmax ? f32_from_bits(stored.code) : of_byte(stored);
    }

    /* Calls use(scale), where scale(i) gives that of block(i). The branches are outside the loops,
     * so that the loads which miss the nearest cache all start together. A kernel that is short of
     * registers takes fewer TRAITS, and its planner declines the others. */
    template <int COUNT, uint32_t TRAITS, class Block, class Use>
    KB_MEMBER void gather(Block block, Use use) const {
        if (weight.absmax) {
            float scales[COUNT];
            KB_UNROLL
            for (int i = 0; i < COUNT; i++)
                scales[i] = weight.absmax[block(i)];
            use([&](int i) { return scales[i]; });
        } else if (weight.traits & TRAITS & TRAIT_BYTE_SCALES) {
            gather_bytes<COUNT>(block, use, [&](uint32_t) { return make_float2(1.0F, offset); });
        } else if (weight.traits & TRAITS & TRAIT_NESTED_OFFSETS) {
            gather_bytes<COUNT>(block, use, [&](uint32_t nested) {
                return make_float2(weight.nested_absmax[nested], weight.nested_offsets[nested]);
            });
        } else {
            gather_bytes<COUNT>(block, use, [&](uint32_t nested) {
                return make_float2(weight.nested_absmax[nested], offset);
            });
        }
    }

    /* Sixteen neighbours, from a multiple of 16 on. Only the first `valid` are read. */
    KB_MEMBER void run(int64_t first, int valid, float (&scales)[16]) const {
        if (weight.absmax) {
            load16(GPU_F32, weight.absmax, first, valid, scales);
            return;
        }
        const int64_t nested = first >> NESTED_BLOCK_SHIFT;
        const float factor = weight.nested_absmax ? weight.nested_absmax[nested] : 1.0F;
        const float own_offset = weight.nested_offsets ? weight.nested_offsets[nested] : offset;
        const uint4 codes = load_chunk(weight.scale_codes + first, valid);
        KB_UNROLL
        for (int i = 0; i < 16; i++)
            scales[i] = of_byte({chunk_byte(codes, i), factor, own_offset});
    }

  private:
    KB_MEMBER float of_byte(stored_scale stored) const {
        return nested_scale(table.nested_values[stored.code], stored.factor, stored.offset);
    }

    template <int COUNT, class Block, class Use, class SecondLevel>
    KB_MEMBER void gather_bytes(Block block, Use use, SecondLevel second_level) const {
        uint32_t codes[COUNT];
        KB_UNROLL
        for (int i = 0; i < COUNT; i++)
            codes[i] = weight.scale_codes[block(i)];
        use([&](int i) {
            const float2 second = second_level(block(i) >> NESTED_BLOCK_SHIFT);
            return of_byte({codes[i], second.x, second.y});
        });
    }
};

#endif
