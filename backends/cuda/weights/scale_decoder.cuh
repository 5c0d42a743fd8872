/* The decoder of scales. A kernel says which blocks it wants and where their scales go; only this
 * file and scale_runs.cuh know how they are stored. */
#ifndef KBIT_CUDA_WEIGHTS_SCALE_DECODER_CUH
#define KBIT_CUDA_WEIGHTS_SCALE_DECODER_CUH

#include "backends/cuda/weights/pair_table.cuh"

/* What memory holds for one scale. A plain one is only a factor. */
struct stored_scale {
    uint32_t code;
    float factor, offset;
};

/* Make it once the weights may be read. A kernel pays only for the TRAITS that it takes, and its
 * planner declines the others. */
template <uint32_t TRAITS = FLAT_TRAITS> struct scale_decoder {
    /* Nested scales are bytes too, and need no trait. Only integer and 8-bit codes have neither. */
    static constexpr bool TAKES_BYTE_SCALES =
        TRAITS & TRAIT_BYTE_SCALES || !(TRAITS & (TRAIT_ZERO_POINTS | TRAITS_OF_BYTE_CODES));

    const weight_params &weight;
    const float *byte_values;
    float offset;

    /* `values` is the copy in shared memory of what each byte of the scales stands for. */
    KB_MEMBER scale_decoder(const weight_params &w, const float *values)
        : weight(w), byte_values(values), offset(TAKES_BYTE_SCALES ? weight_offset(&w) : 0.0F) {}

    static KB_MEMBER bool has(const weight_params &weight, uint32_t trait) {
        return weight.traits & TRAITS & trait;
    }

    /* Calls ask(address, bytes) for the first level of storage, and prefetches the second. */
    template <class Ask>
    static KB_MEMBER void prefetch(const weight_params &weight, int64_t first, int count, Ask ask) {
        constexpr int SECTOR_BLOCKS = 8 << NESTED_BLOCK_SHIFT;
        if (has(weight, TRAIT_ZERO_POINTS))
            ask(weight.zero_points + first, count);
        if (has(weight, TRAIT_HALF_SCALES)) {
            ask(weight.half_scales + first, count * sizeof(uint16_t));
            return;
        }
        if (!TAKES_BYTE_SCALES || weight.absmax) {
            ask(weight.absmax + first, count * sizeof(float));
            return;
        }
        ask(weight.scale_codes + first, count);
        for (int at = 0; at < count && !has(weight, TRAIT_BYTE_SCALES); at += SECTOR_BLOCKS) {
            prefetch_line(weight.nested_absmax + ((first + at) >> NESTED_BLOCK_SHIFT));
            if (has(weight, TRAIT_NESTED_OFFSETS))
                prefetch_line(weight.nested_offsets + ((first + at) >> NESTED_BLOCK_SHIFT));
        }
    }

    /* A kernel that has other work to do while the loads are on their way starts from blank scales,
     * fetches them, which writes only what the format has, and later finishes each scale. */
    KB_MEMBER stored_scale blank() const {
        return {0, 1.0F, offset};
    }

    KB_MEMBER void fetch(uint32_t block, stored_scale &stored) const {
        static_assert(TRAITS == FLAT_TRAITS);
        const float *factors = weight.absmax ? weight.absmax : weight.nested_absmax;
        const uint32_t index = block >> (weight.absmax ? 0 : NESTED_BLOCK_SHIFT);
        load_if(!weight.absmax, weight.scale_codes + block, stored.code);
        load_if(factors, factors + index, stored.factor);
        load_if(weight.nested_offsets, weight.nested_offsets + index, stored.offset);
    }

    KB_MEMBER float finish(stored_scale stored) const {
        const float nested = of_byte(stored);
        return weight.absmax ? stored.factor : nested;
    }

    /* The same at once, by a whole warp, in a third fewer registers: offsets come in a second
     * round of loads. */
    template <int COUNT, class Block>
    KB_MEMBER void decode(Block block, float (&scales)[COUNT]) const {
        static_assert(!(TRAITS & TRAIT_FACTORS));
        if (has(weight, TRAIT_HALF_SCALES)) {
            uint32_t halves[COUNT];
            KB_UNROLL
            for (int i = 0; i < COUNT; i++)
                halves[i] = weight.half_scales[block(i)];
            __syncwarp(); /* as in decode_bytes */
            KB_UNROLL
            for (int i = 0; i < COUNT; i++)
                scales[i] = widen(weight.scale_dtype, halves[i]);
        } else if (!TAKES_BYTE_SCALES || weight.absmax) {
            KB_UNROLL
            for (int i = 0; i < COUNT; i++)
                scales[i] = weight.absmax[block(i)];
        } else {
            decode_bytes(block, scales);
        }
    }

    /* For a kernel that is short of registers. It calls use(scale), where scale(i) gives that of
     * block(i). The first level's loads, which miss the nearest cache, all start together. */
    template <int COUNT, class Block, class Use> KB_MEMBER void gather(Block block, Use use) const {
        static_assert(!(TRAITS & ~FLAT_TRAITS));
        if (weight.absmax) {
            float scales[COUNT];
            KB_UNROLL
            for (int i = 0; i < COUNT; i++)
                scales[i] = weight.absmax[block(i)];
            use([&](int i) { return scales[i]; });
        } else {
            uint32_t codes[COUNT];
            KB_UNROLL
            for (int i = 0; i < COUNT; i++)
                codes[i] = weight.scale_codes[block(i)];
            use([&](int i) { return of_byte(with_second_level(codes[i], block(i))); });
        }
    }

    /* Sixteen neighbours, from a multiple of 16 on. Only the first `valid` are read. */
    KB_MEMBER void run(int64_t first, int valid, float (&scales)[16]) const {
        static_assert(TRAITS == FLAT_TRAITS);
        if (weight.absmax) {
            load16(GPU_F32, weight.absmax, first, valid, scales);
            return;
        }
        const stored_scale shared = with_second_level(0, first);
        const uint4 codes = load_chunk(weight.scale_codes + first, valid);
        KB_UNROLL
        for (int i = 0; i < 16; i++)
            scales[i] = of_byte({chunk_byte(codes, i), shared.factor, shared.offset});
    }

    KB_MEMBER float of_byte(stored_scale stored) const {
        return nested_scale(byte_values[stored.code], stored.factor, stored.offset);
    }

  private:
    template <int COUNT, class Block>
    KB_MEMBER void decode_bytes(Block block, float (&scales)[COUNT]) const {
        uint32_t codes[COUNT];
        KB_UNROLL
        for (int i = 0; i < COUNT; i++) {
            codes[i] = weight.scale_codes[block(i)];
            scales[i] = factor_of(block(i));
        }
        __syncwarp(); /* or else the assembler decodes among the loads, which then wait in turn */
        const bool adds_later = has(weight, TRAIT_NESTED_OFFSETS);
        /* The shuffle keeps the compiler from holding the blocks' numbers for the second round. */
        const int zero = kept_in_register(lane_id()) - lane_id();
        KB_UNROLL
        for (int i = 0; i < COUNT; i++)
            scales[i] = of_byte({codes[i], scales[i], adds_later ? -0.0F : offset});
        if (!adds_later)
            return;
        KB_UNROLL
        for (int i = 0; i < COUNT; i++)
            scales[i] += weight.nested_offsets[block(i + zero) >> NESTED_BLOCK_SHIFT];
    }

    template <class Index> KB_MEMBER float factor_of(Index block) const {
        return has(weight, TRAIT_BYTE_SCALES) ? 1.0F
                                              : weight.nested_absmax[block >> NESTED_BLOCK_SHIFT];
    }

    template <class Index>
    KB_MEMBER stored_scale with_second_level(uint32_t code, Index block) const {
        const Index nested = block >> NESTED_BLOCK_SHIFT;
        return {code, factor_of(block),
                has(weight, TRAIT_NESTED_OFFSETS) ? weight.nested_offsets[nested] : offset};
    }
};

#endif
