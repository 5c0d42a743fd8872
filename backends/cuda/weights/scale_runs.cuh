/* Reads scales a run at a time, for the kernels that have few instructions to spend on each. A lone
 * warp is slow at branches, so each choice of format is made once for a whole batch of runs. A
 * kernel pays only for the TRAITS that it takes. */
#ifndef KBIT_CUDA_WEIGHTS_SCALE_RUNS_CUH
#define KBIT_CUDA_WEIGHTS_SCALE_RUNS_CUH

#include "backends/cuda/weights/byte_codes.cuh"
#include "backends/cuda/weights/scale_decoder.cuh"

/* Of a row, in the units of its layout. */
KB_FN uint32_t unit_at(const scale_layout &layout, uint32_t column) {
    return __umulhi(column / 8, layout.reciprocal);
}

struct run_place {
    int row;
    uint32_t unit;
};

KB_FN uint32_t block_at(const scale_layout &layout, run_place place) {
    return (place.row * layout.row_units + place.unit) >> layout.unit_shift;
}

/* What memory holds for COUNT runs, each with its first scale in the lowest bits. */
template <int COUNT> struct stored_runs { uint32_t scales[COUNT], zero_points[COUNT]; };

/* The second level of byte scales, which a whole run shares. */
template <int COUNT> struct run_factors { float factors[COUNT], offsets[COUNT]; };

template <int DTYPE, uint32_t TRAITS> struct run_decoder : scale_decoder<TRAITS> {
    using base = scale_decoder<TRAITS>;
    using base::has;
    using base::weight;

    const scale_layout &layout;
    float factor; /* of all the rows, unless they have their own */

    KB_MEMBER run_decoder(const weight_params &w, const scale_layout &l, const float *values)
        : base(w, values), layout(l), factor(has(w, TRAIT_FACTORS) ? w.factors[0] : 1.0F) {}

    /* Starts the loads for the run at each place(i). */
    template <int COUNT, class Place>
    KB_MEMBER void fetch(Place place, stored_runs<COUNT> &runs) const {
        const auto load = [&](const void *first, uint32_t size, auto word, uint32_t(&to)[COUNT]) {
            KB_UNROLL
            for (int i = 0; i < COUNT; i++)
                to[i] = *(const decltype(word) *)((const uint8_t *)first +
                                                  (uint64_t)block_at(layout, place(i)) * size);
        };
        const uint32_t run_bytes = layout.scale_bytes << layout.run_shift;
        if (run_bytes == 4)
            load(layout.first, layout.scale_bytes, uint32_t(), runs.scales);
        else if (!base::TAKES_BYTE_SCALES || run_bytes == 2)
            load(layout.first, layout.scale_bytes, uint16_t(), runs.scales);
        else
            load(layout.first, 1, uint8_t(), runs.scales);

        if (!has(weight, TRAIT_ZERO_POINTS)) {
            KB_UNROLL
            for (uint32_t &zero_points : runs.zero_points)
                zero_points = INT4_ZERO * 0x101U;
        } else if (layout.run_shift) {
            load(weight.zero_points, 1, uint16_t(), runs.zero_points);
        } else {
            load(weight.zero_points, 1, uint8_t(), runs.zero_points);
        }
    }

    /* Likewise. These loads mostly meet in the L1 cache, so they may come late. */
    template <int COUNT, class Place>
    KB_MEMBER void fetch(Place place, run_factors<COUNT> &second) const {
        const auto load_nested = [&](const float *from, float(&to)[COUNT]) {
            KB_UNROLL
            for (int i = 0; i < COUNT; i++)
                to[i] = from[block_at(layout, place(i)) >> NESTED_BLOCK_SHIFT];
        };
        KB_UNROLL
        for (int i = 0; i < COUNT; i++) {
            second.factors[i] = factor;
            second.offsets[i] = this->offset;
        }
        if (has(weight, TRAIT_FACTORS) && weight.factor_per_row) {
            KB_UNROLL
            for (int i = 0; i < COUNT; i++)
                second.factors[i] = weight.factors[place(i).row];
        } else if (base::TAKES_BYTE_SCALES && weight.nested_absmax) {
            load_nested(weight.nested_absmax, second.factors);
            if (has(weight, TRAIT_NESTED_OFFSETS))
                load_nested(weight.nested_offsets, second.offsets);
        }
    }

    /* The scale that suits the values which the decoder of codes gives. */
    KB_MEMBER float for_codes(float scale) const {
        return TRAITS & TRAITS_OF_BYTE_CODES ? scale * byte_code_divisor<DTYPE>(weight) : scale;
    }

    /* Calls use(take), where take(word, i) removes the first scale of run i from its word. */
    template <int COUNT, class Use>
    KB_MEMBER void with_format(const run_factors<COUNT> &second, Use use) const {
        const auto take_by = [&](int bits, auto decode) {
            use([&](uint32_t &word, int i) {
                const float scale = decode(word, i);
                word >>= bits;
                return for_codes(scale);
            });
        };
        if (base::TAKES_BYTE_SCALES && layout.scale_bytes == 1)
            take_by(8, [&](uint32_t word, int i) {
                return this->of_byte({word & 0xff, second.factors[i], second.offsets[i]});
            });
        else if (layout.scale_bytes == 4)
            take_by(0, [](uint32_t word, int) { return f32_from_bits(word); });
        else if (weight.scale_dtype == GPU_F16)
            take_by(16, [](uint32_t word, int) { return widen(GPU_F16, word); });
        else
            take_by(16, [](uint32_t word, int) { return widen(GPU_BF16, word); });
    }

    /* Removes the first zero point of a run, and gives what to add to the values of codes, where
     * code 0 has the value `lowest`. Next to 2^23, the low bits of an f32 are an integer. */
    static KB_MEMBER float take_shift(uint32_t &word, float lowest = -INT4_ZERO) {
        const float raised = f32_from_bits(__byte_perm(word, f32_bits(0x1p23F), 0x7440));
        word >>= 8;
        return (0x1p23F - lowest) - raised;
    }

    /* Brings the run of a later call into the L1 cache. */
    KB_MEMBER void prefetch_run(run_place place) const {
        prefetch_near((const uint8_t *)layout.first +
                      (uint64_t)block_at(layout, place) * layout.scale_bytes);
    }
};

#endif
