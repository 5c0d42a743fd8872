/* The warps of the slab kernel that multiply. Each takes 16 bytes of every row of a stage. */
#ifndef KBIT_CUDA_SLAB_MULTIPLIER_CUH
#define KBIT_CUDA_SLAB_MULTIPLIER_CUH

#include "backends/cuda/slab/scale_windows.cuh"
#include "backends/cuda/slab/staged_scales.cuh"
#include "backends/cuda/slab/sums.cuh"

template <class Shape>
using slab_scales =
    std::conditional_t<SLAB_HAS_WINDOWS(Shape::TRAITS), scale_windows<Shape>, staged_scales<Shape>>;

/* Scales the operand of the entry's first or second unit. */
template <class Shape>
KB_FN void apply_scales(const scale_entry<Shape> &scales, int side, uint32_t (&a)[4]) {
    KB_UNROLL
    for (int i = 0; i < 4; i++) {
        if constexpr (Shape::HAS_ZEROS)
            a[i] = add_half<Shape::DTYPE>(a[i], side ? scales.w : scales.z, i % 2);
        a[i] = multiply_by_half<Shape::DTYPE>(a[i], side ? scales.y : scales.x, i % 2);
    }
}

/* Where a lane finds its values of x in a slot. Rows past the last of x read other bytes of the
 * slot, for sums that are dropped. */
template <class Shape> KB_FN uint32_t own_x_offset(const slab &s, int warp) {
    constexpr int PER_STEP = SLAB_STEP_K / Shape::WARP_K;
    const int row = warp / PER_STEP * s.x_box_rows + x_row_of(quad_id());
    const int byte = (warp % PER_STEP * 4 + lane_in_quad()) * Shape::WARP_K / 2;
    return kept_in_register(Shape::UNITS * UNIT_BYTES +
                            swizzled<SLAB_BOX_BYTES>(row * SLAB_BOX_BYTES + byte));
}

KB_FN uint32_t own_weight_offset(int warp) {
    return kept_in_register(swizzled<SLAB_BOX_BYTES>(lane_id() * SLAB_BOX_BYTES + warp * 16));
}

/* An arrival can overtake the warp's loads from the slot, and TMA would then write under them. So
 * its address waits for `loaded`, which the last of them went into, through a mask that is always
 * 0. */
KB_FN void release_slot(const slab &s, slot_cursor ring, uint32_t loaded) {
    const uint32_t never = s.p.slots / (2 * SLAB_MOST_SLOTS);
    barrier_arrive_warp(&s.controls.empty[ring.slot + (loaded & never)]);
}

/* A stage is multiplied in phases, each of one or two operands: half of a warp's K of a unit.
 * With two warps on a scheduler nothing else hides latency, so a phase looks up the operands of the
 * next one before it multiplies its own, across the end of a stage too. */
template <class Shape> struct table_multiplier : slab_sums<Shape> {
    using slab_sums<Shape>::sums;
    using reader = typename slab_scales<Shape>::reader;
    static constexpr int DTYPE = Shape::DTYPE, BATCHES = Shape::BATCHES, UNITS = Shape::UNITS;
    static constexpr int OPERANDS = 2 * UNITS;
    static constexpr int PHASE = BATCHES > 2 && UNITS > 2 ? 1 : 2; /* as the registers allow */

    pair_lookup<DTYPE> lookup;
    uint32_t w_offset, x_offset;
    uint4 words; /* of two units */
    uint32_t values[PHASE][4];

    KB_MEMBER table_multiplier(const slab &s, int warp)
        : lookup(s.table<Shape>()), w_offset(own_weight_offset(warp)),
          x_offset(own_x_offset<Shape>(s, warp)) {}

    /* Two units take turns, so that an mma does not wait for the one before it. */
    static constexpr KB_MEMBER bool is_alone(int operand) {
        return operand / 4 * 2 + 1 == UNITS;
    }
    static constexpr KB_MEMBER int side_of(int operand) {
        return is_alone(operand) ? 0 : operand % 2;
    }
    static constexpr KB_MEMBER int half_of(int operand) {
        return is_alone(operand) ? operand % 2 : operand / 2 % 2;
    }

    KB_MEMBER void load_words(uint32_t slot, int operand) {
        const uint32_t at = slot + w_offset + operand / 2 * UNIT_BYTES;
        words = is_alone(operand) ? load_two_matrices(at) : load_matrices<false>(at);
    }

    KB_MEMBER void look_up(int first) {
        KB_UNROLL
        for (int i = 0; i < 4 * PHASE; i++) {
            const int operand = first + i / 4;
            values[i / 4][i % 4] = lookup(chunk_word(words, 2 * side_of(operand) + i % 2),
                                          byte_selector(2 * half_of(operand) + i / 2 % 2));
        }
    }

    KB_MEMBER void multiply(int operand, uint32_t (&a)[4], const scale_entry<Shape> &scales,
                            const uint4 *x) {
        const int side = side_of(operand), half = half_of(operand);
        apply_scales<Shape>(scales, side, a);
        KB_UNROLL
        for (int batch = 0; batch < BATCHES; batch++)
            mma<DTYPE>(sums[(operand / 4 * 2 + side) * BATCHES + batch], a,
                       chunk_word(x[batch], 2 * half), chunk_word(x[batch], 2 * half + 1));
    }

    KB_MEMBER void multiply_stages(const slab &s, int warp) {
        slot_cursor ring = {0, 0};
        uint32_t address = s.slot_address<Shape>(0);
        reader scales(s, warp);
        /* Loads the words that the phase after next will look up, if it needs new ones. A slot is
         * free as soon as its last bytes are in registers. */
        const auto run_ahead = [&](int operand, int stage, const uint4(&x)[BATCHES]) {
            if (operand < OPERANDS && operand % 4 == 0)
                load_words(address, operand);
            constexpr int LAST_WORDS = (OPERANDS - 1) / 4 * 4;
            if (operand == max(LAST_WORDS, PHASE) + PHASE) {
                uint32_t loaded = words.x;
                KB_UNROLL
                for (const uint4 &batch : x)
                    loaded |= batch.x;
                release_slot(s, ring, loaded);
            }
            if (operand == OPERANDS) {
                ring.advance(s.p);
                address = s.slot_address<Shape>(ring.slot);
                if (stage + 1 < s.stages)
                    barrier_wait(&s.controls.full[ring.slot], ring.parity);
                load_words(address, 0);
            }
        };
        barrier_wait(&s.controls.full[0], 0);
        load_words(address, 0);
        look_up(0);
        KB_NO_UNROLL
        for (int stage = 0; stage < s.stages; stage++) {
            scales.begin_stage(stage);
            uint4 x[BATCHES];
            scale_entry<Shape> entry;
            KB_UNROLL
            for (int first = 0; first < OPERANDS; first += PHASE) {
                if (first % 4 == 0)
                    entry = scales.load(first / 2);
                KB_UNROLL
                for (int batch = 0; batch < BATCHES && first == 0; batch++)
                    x[batch] = load_shared<uint4>(address + x_offset +
                                                  batch * SLAB_BATCH * SLAB_BOX_BYTES);
                uint32_t a[PHASE][4];
                KB_UNROLL
                for (int i = 0; i < 4 * PHASE; i++)
                    a[i / 4][i % 4] = values[i / 4][i % 4];
                look_up((first + PHASE) % OPERANDS);
                run_ahead(first + 2 * PHASE, stage, x);
                KB_UNROLL
                for (int i = 0; i < PHASE; i++)
                    multiply(first + i, a[i], entry, x);
            }
            scales.end_stage(s, stage);
        }
    }
};

/* A lane's four bytes of a row are its part of one operand. */
template <int DTYPE> struct byte_operands {
    static constexpr int COUNT = 1;
    using x_words = uint2;
    byte_decoder<DTYPE> decode;

    KB_MEMBER explicit byte_operands(const weight_params &weight) : decode(weight) {}

    KB_MEMBER uint32_t weights(uint32_t word, int pair) const {
        return decode(word, 0, byte_pair_selector(2 * pair, 2 * pair + 1));
    }

    static KB_MEMBER uint32_t x(uint2 words, int pair) {
        return pair ? words.y : words.x;
    }
};

/* Integer codes j and j + 4 of a word become a pair by one mask, and x is paired to match. The zero
 * point's sum then takes INTEGER_BASE off as well. */
template <int DTYPE> struct integer_operands {
    static constexpr int COUNT = 2;
    using x_words = uint4;
    uint32_t bases; /* in a register, so that one instruction masks and joins */

    KB_MEMBER explicit integer_operands(const weight_params &)
        : bases(kept_in_register(narrow_pair(DTYPE, INTEGER_BASE<DTYPE>, INTEGER_BASE<DTYPE>))) {}

    KB_MEMBER uint32_t weights(uint32_t word, int pair) const {
        return word >> 4 * pair & 0x000f000fU | bases;
    }

    static KB_MEMBER uint32_t x(uint4 words, int pair) {
        const uint32_t low = chunk_word(words, pair / 2), high = chunk_word(words, 2 + pair / 2);
        return pair % 2 ? high_halves(low, high) : low_halves(low, high);
    }
};

/* Nothing is looked up, so all the loads of a stage start together. */
template <class Shape, class Operands> struct arithmetic_multiplier : slab_sums<Shape> {
    using slab_sums<Shape>::sums;
    using reader = typename slab_scales<Shape>::reader;
    static constexpr int DTYPE = Shape::DTYPE, BATCHES = Shape::BATCHES, UNITS = Shape::UNITS;

    const Operands operands;
    const uint32_t w_offset, x_offset;

    KB_MEMBER arithmetic_multiplier(const slab &s, int warp)
        : operands(s.part.weight), w_offset(own_weight_offset(warp)),
          x_offset(own_x_offset<Shape>(s, warp)) {}

    /* Returns a word that all its loads from the slot went into. */
    KB_MEMBER uint32_t multiply_stage(uint32_t slot, const reader &scales) {
        uint32_t loaded = 0;
        uint32_t x[BATCHES][2 * Operands::COUNT];
        KB_UNROLL
        for (int batch = 0; batch < BATCHES; batch++) {
            const auto words = load_shared<typename Operands::x_words>(
                slot + x_offset + batch * SLAB_BATCH * SLAB_BOX_BYTES);
            KB_UNROLL
            for (int pair = 0; pair < 2 * Operands::COUNT; pair++)
                x[batch][pair] = Operands::x(words, pair);
            loaded |= words.x;
        }
        const auto load_words = [&](int unit) {
            const uint32_t at = slot + w_offset + unit * UNIT_BYTES;
            return unit + 1 == UNITS ? load_two_matrices(at) : load_matrices<false>(at);
        };
        uint4 next = load_words(0);
        KB_UNROLL
        for (int first = 0; first < UNITS; first += 2) {
            const uint4 words = next;
            if (first + 2 < UNITS)
                next = load_words(first + 2);
            const auto entry = scales.load(first);
            KB_UNROLL
            for (int turn = 0; turn < 2 * Operands::COUNT; turn++) {
                const int side = turn % 2, operand = turn / 2;
                if (first + side == UNITS)
                    continue;
                uint32_t a[4];
                KB_UNROLL
                for (int i = 0; i < 4; i++)
                    a[i] =
                        operands.weights(chunk_word(words, 2 * side + i % 2), 2 * operand + i / 2);
                apply_scales<Shape>(entry, side, a);
                KB_UNROLL
                for (int batch = 0; batch < BATCHES; batch++)
                    mma<DTYPE>(sums[(first + side) * BATCHES + batch], a, x[batch][2 * operand],
                               x[batch][2 * operand + 1]);
            }
        }
        return loaded | next.x;
    }

    KB_MEMBER void multiply_stages(const slab &s, int warp) {
        reader scales(s, warp);
        slot_cursor ring = {0, 0};
        KB_NO_UNROLL
        for (int stage = 0; stage < s.stages; stage++, ring.advance(s.p)) {
            barrier_wait(&s.controls.full[ring.slot], ring.parity);
            const uint32_t loaded = multiply_stage(s.slot_address<Shape>(ring.slot), scales);
            scales.end_stage(s, stage);
            release_slot(s, ring, loaded);
        }
    }
};

template <class Shape>
using multiplier = std::conditional_t<
    Shape::TABLE_BYTES != 0, table_multiplier<Shape>,
    arithmetic_multiplier<Shape, std::conditional_t<Shape::HAS_BYTES, byte_operands<Shape::DTYPE>,
                                                    integer_operands<Shape::DTYPE>>>>;

#endif
