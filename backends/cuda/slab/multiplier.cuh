/* The warps of the slab kernel that multiply, and add up and store their sums. */
#ifndef KBIT_CUDA_SLAB_MULTIPLIER_CUH
#define KBIT_CUDA_SLAB_MULTIPLIER_CUH

#include "backends/cuda/slab/block.cuh"

/* Column n of an mma is this row of x, so that two quads of a load meet different banks. */
KB_FN int x_row_of(int n) {
    return n / 2 + n % 2 * 4;
}

/* A stage is multiplied in phases, each of one or two operands: half of a warp's K of a unit.
 * With two warps on a scheduler nothing else hides latency, so a phase looks up the operands of the
 * next one before it multiplies its own, across the end of a stage too. */
template <int DTYPE, int BATCHES, int UNITS> struct multiplier {
    using scales = slab_scales<DTYPE, UNITS>;
    static constexpr int PRODUCTS = UNITS * BATCHES;
    static constexpr int OPERANDS = 2 * UNITS;
    static constexpr int PHASE = BATCHES > 2 && UNITS > 2 ? 1 : 2; /* as the registers allow */

    pair_lookup<DTYPE> lookup;
    uint32_t w_offset, x_offset;
    uint4 words; /* of two units */
    uint32_t values[PHASE][4];
    float sums[PRODUCTS][4] = {};

    KB_MEMBER multiplier(const slab_params &p, const slab &s, int warp) : lookup(s.table) {
        constexpr int PER_STEP = SLAB_STEP_K / WARP_K;
        /* Rows past the last of x read other bytes of the slot, for sums that are dropped. */
        const int x_row = warp / PER_STEP * s.x_box_rows + x_row_of(quad_id());
        const int x_byte = warp % PER_STEP * 2 * WARP_K + lane_in_quad() * 16;
        x_offset = kept_in_register(UNITS * UNIT_BYTES +
                                    swizzled<SLAB_BOX_BYTES>(x_row * SLAB_BOX_BYTES + x_byte));
        w_offset = kept_in_register(
            swizzled<SLAB_BOX_BYTES>(lane_id() * SLAB_BOX_BYTES + warp * WARP_K / 2));
    }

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

    KB_MEMBER void multiply(int operand, uint32_t (&a)[4], uint2 scale_pairs, const uint4 *x) {
        const int side = side_of(operand), half = half_of(operand);
        KB_UNROLL
        for (int i = 0; i < 4; i++)
            a[i] = multiply_by_half<DTYPE>(a[i], side ? scale_pairs.y : scale_pairs.x, i % 2);
        KB_UNROLL
        for (int batch = 0; batch < BATCHES; batch++)
            mma<DTYPE>(sums[(operand / 4 * 2 + side) * BATCHES + batch], a,
                       chunk_word(x[batch], 2 * half), chunk_word(x[batch], 2 * half + 1));
    }

    KB_MEMBER void multiply_stages(const slab_params &p, const slab &s, int warp) {
        slot_cursor ring = {0, 0};
        uint32_t address = s.slot_address(p, 0), window = 0;
        const uint32_t first_entry = kept_in_register(
            shared_address(&s.controls.windows[0].entries[quad_id()][warp * WARP_K / SLAB_STEP_K]));
        /* Loads the words that the phase after next will look up, if it needs new ones. A slot is
         * free as soon as its last bytes are in registers. */
        const auto run_ahead = [&](int operand, int stage) {
            constexpr int LAST_WORDS = (OPERANDS - 1) / 4 * 4;
            if (operand < OPERANDS && operand % 4 == 0)
                load_words(address, operand);
            if (operand == max(LAST_WORDS, 2 * PHASE))
                barrier_arrive_warp(&s.controls.empty[ring.slot]);
            if (operand == OPERANDS) {
                ring.advance(p);
                address = s.slot_address(p, ring.slot);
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
            if (stage % scales::STAGES == 0 && stage > 0) {
                window_barrier();
                window ^= sizeof(scale_window);
            }
            const uint32_t entry =
                first_entry + window + stage % scales::STAGES * STAGE_STEPS * sizeof(uint4);
            uint4 x[BATCHES];
            uint2 scale_pairs;
            KB_UNROLL
            for (int first = 0; first < OPERANDS; first += PHASE) {
                if (first % 4 == 0)
                    scale_pairs =
                        load_shared<uint2>(entry + first / 8 * scales::STEPS * sizeof(uint4) +
                                           first / 4 % 2 * sizeof(uint2));
                KB_UNROLL
                for (int batch = 0; batch < BATCHES && first == 0; batch++)
                    x[batch] = load_shared<uint4>(address + x_offset +
                                                  batch * SLAB_BATCH * SLAB_BOX_BYTES);
                uint32_t a[PHASE][4];
                KB_UNROLL
                for (int i = 0; i < 4 * PHASE; i++)
                    a[i / 4][i % 4] = values[i / 4][i % 4];
                look_up((first + PHASE) % OPERANDS);
                run_ahead(first + 2 * PHASE, stage);
                KB_UNROLL
                for (int i = 0; i < PHASE; i++)
                    multiply(first + i, a[i], scale_pairs, x);
            }
        }
    }

    KB_MEMBER void store(const slab_params &p, const slab &s, int product, float4 sum) const {
        const matmul_params &out = p.product;
        const float values[] = {sum.x, sum.y, sum.z, sum.w};
        KB_UNROLL
        for (int half = 0; half < 2; half++) {
            const int row = product / BATCHES * SLAB_UNIT + half * QUADS + quad_id();
            if (row >= s.rows)
                continue;
            const int column = s.first_column + row;
            const float bias = out.bias ? load_value(DTYPE, out.bias, s.first_row + row) : 0.0F;
            KB_UNROLL
            for (int i = 0; i < 2; i++) {
                const int x_row = product % BATCHES * SLAB_BATCH + x_row_of(2 * lane_in_quad() + i);
                if (x_row < s.x_rows)
                    store_value(DTYPE, out.y, (s.first_x_row + x_row) * out.ld_y + column,
                                values[2 * half + i] + bias);
            }
        }
    }

    /* The warps' sums meet where the table and the ring were, and are added in a fixed order. In a
     * cluster, each mma's results then go to one block, which adds them in the order of rank. */
    KB_MEMBER void finish(const slab_params &p, const slab &s, int warp) {
        constexpr int ROUNDS = (PRODUCTS + SLAB_WARPS - 1) / SLAB_WARPS;
        float4 *partial = (float4 *)&s.table + lane_id();
        const int rank_mask = p.splits - 1;
        const auto owner = [&](int product) {
            return (product + product / SLAB_WARPS) & rank_mask;
        };
        const auto inbox = [&](int product, int from) {
            return (float4 *)(&s.controls + 1) + ((product & ~rank_mask) + from) * WARP + lane_id();
        };
        named_barrier<MULTIPLIERS>(AMONG_MULTIPLIERS);
        KB_UNROLL
        for (int i = 0; i < PRODUCTS; i++)
            partial[(i * SLAB_WARPS + warp) * WARP] =
                make_float4(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
        if (p.splits > 1) {
            const int owned = __popc(
                __ballot_sync(0xffffffffU, lane_id() < PRODUCTS && owner(lane_id()) == s.rank));
            if (threadIdx.x == 0)
                barrier_arrive_expecting(&s.controls.received, owned * rank_mask * SLAB_SUM_BYTES);
            cluster_wait();
        }
        named_barrier<MULTIPLIERS>(AMONG_MULTIPLIERS);
        float4 totals[ROUNDS] = {};
        KB_UNROLL
        for (int round = 0, i = warp; round < ROUNDS; round++, i += SLAB_WARPS) {
            if (i >= PRODUCTS)
                break;
            KB_UNROLL
            for (int from = 0; from < SLAB_WARPS; from++)
                add_to(totals[round], partial[(i * SLAB_WARPS + from) * WARP]);
            if (owner(i) != s.rank)
                send_to_block(owner(i), inbox(i, s.rank), *(const uint4 *)&totals[round],
                              &s.controls.received);
        }
        if (p.splits > 1)
            barrier_wait(&s.controls.received, 0);
        KB_UNROLL
        for (int round = 0, i = warp; round < ROUNDS; round++, i += SLAB_WARPS) {
            if (i >= PRODUCTS || owner(i) != s.rank)
                continue;
            KB_NO_UNROLL
            for (int other = 0; other < rank_mask; other++)
                add_to(totals[round], *inbox(i, other + (other >= s.rank)));
            store(p, s, i, totals[round]);
        }
    }
};

#endif
