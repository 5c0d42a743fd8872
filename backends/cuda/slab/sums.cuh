/* The sums of a multiplier warp of the slab kernel, and how the warps add them up and store them.
 */
#ifndef KBIT_CUDA_SLAB_SUMS_CUH
#define KBIT_CUDA_SLAB_SUMS_CUH

#include "backends/cuda/slab/block.cuh"

/* Column n of an mma is this row of x, so that two quads of a load meet different banks. */
KB_FN int x_row_of(int n) {
    return n / 2 + n % 2 * 4;
}

template <class Shape> struct slab_sums {
    static constexpr int DTYPE = Shape::DTYPE, BATCHES = Shape::BATCHES;
    static constexpr int PRODUCTS = Shape::UNITS * BATCHES;

    float sums[PRODUCTS][4] = {};

    KB_MEMBER void store(const slab &s, int product, float4 sum) const {
        const slab_part &out = s.part;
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
    KB_MEMBER void finish(const slab &s, int warp) {
        const slab_params &p = s.p;
        wait_for_earlier_kernel();
        constexpr int ROUNDS = (PRODUCTS + SLAB_WARPS - 1) / SLAB_WARPS;
        float4 *partial = (float4 *)s.shared + lane_id();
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
            store(s, i, totals[round]);
        }
    }
};

#endif
