/* x · Wᵀ for up to 32 rows of x on Hopper, at the speed at which the weights can be read.
 *
 * W is [N, K], as stored. A block owns a slab of consecutive weight rows, as many as its share, or
 * a part of the slab's K if it is in a cluster. One warp has TMA fill a ring of stages, each with
 * 256 values of K, and three decode the scales. Each of the other eight takes 32 of those values
 * for all the rows, so that x is read once: the order along K is free, and ldmatrix gives a lane
 * four bytes of a row, which match 16 bytes of x.
 *
 * A block takes half a multiprocessor. The next kernel can then start beside it, build its table
 * and ask for its weights, and memory stays busy between the two.
 *
 * With groups, a block takes a slab for one row tile of one group, and two such blocks share a
 * multiprocessor. The grid has room for the most row tiles that the offsets could give. */
#include "backends/cuda/slab/multiplier.cuh"

namespace {

/* Stages that a block asks for while the kernel before it ends. */
constexpr int HEAD_START = 8;
constexpr int GROUPED_HEAD_START = 3;
/* The next kernel may start when this many are left to copy. Any sooner, its requests would hold up
 * this one's. Any later, some blocks have ended, and two of its own land on one multiprocessor. */
constexpr int HANDOVER = 2;

template <int UNITS> KB_FN void copy_stages(const slab_params &p, const slab &s, int head_start) {
    const auto corner = [&](int stage) {
        return make_int2((s.first_stage + stage) * SLAB_BOX_BYTES, s.first_row);
    };
    const auto copy_weights = [&](int stage, int slot) {
        load_box_once(p.w, corner(stage), s.slot_address(p, slot), &s.controls.full[slot]);
    };
    const int early = p.constant_weights ? min((int)p.slots, s.stages) : 0;
    KB_NO_UNROLL
    for (int stage = 0; stage < min(max(head_start, early), s.stages); stage++) {
        if (!is_elected())
            continue;
        if (stage < early)
            copy_weights(stage, stage);
        else
            prefetch_box_to_l2(p.w, corner(stage));
    }
    wait_for_earlier_kernel();
    const int handover = max(s.stages - 1 - HANDOVER, 0);
    slot_cursor ring = {0, 1};
    KB_NO_UNROLL
    for (int stage = 0; stage < s.stages; stage++, ring.advance(p)) {
        barrier_wait(&s.controls.empty[ring.slot], ring.parity);
        if (is_elected()) {
            barrier_arrive_expecting(&s.controls.full[ring.slot], p.copy_bytes);
            if (stage >= early)
                copy_weights(stage, ring.slot);
            load_box(p.x, make_int3(0, s.first_x_row, (s.first_stage + stage) * STAGE_STEPS),
                     s.slot_address(p, ring.slot) + UNITS * UNIT_BYTES,
                     &s.controls.full[ring.slot]);
        }
        if (stage == handover)
            let_next_kernel_start();
    }
}

/* Each block of a cluster asks for its share of the slab's scales. */
template <uint32_t TRAITS> KB_FN void prefetch_scales(const slab_params &p, const slab &s) {
    const weight_params &weight = p.product.weight;
    const int64_t slab_first = s.first_row * p.product.k >> weight.block_shift;
    const int count = (s.rows * (int)p.product.k >> weight.block_shift) / p.splits;
    const int64_t first = slab_first + s.rank * count;
    scale_decoder<TRAITS>::prefetch(
        weight, first, count, [](const void *at, uint32_t bytes) { prefetch_range(at, bytes); });
}

/* The multipliers decode the first window themselves. */
template <class Scales, int AT_ONCE>
KB_FN void decode_scales(const slab_params &p, const slab &s, int warp) {
    if (!p.constant_weights)
        wait_for_earlier_kernel();
    const Scales scales(p.product, s.table, s.first_row, s.rows);
    int window = 1;
    KB_NO_UNROLL
    for (int stage = Scales::STAGES; stage < s.stages; stage += Scales::STAGES, window ^= 1) {
        KB_NO_UNROLL
        for (int quad = warp; quad < QUADS; quad += AT_ONCE * DECODER_WARPS)
            scales.template fill<AT_ONCE, DECODER_WARPS>(s.controls.windows[window],
                                                         s.first_stage + stage, quad);
        window_barrier();
    }
}

KB_FN void start_barriers(const slab_params &p, const slab &s) {
    if (lane_id() < p.slots) {
        barrier_init(&s.controls.full[lane_id()], 1);
        barrier_init(&s.controls.empty[lane_id()], SLAB_WARPS);
    }
    if (lane_id() == 0)
        barrier_init(&s.controls.received, 1);
    publish_barriers();
    __syncwarp();
}

template <int DTYPE, int BATCHES, int UNITS>
__global__ void __launch_bounds__(SLAB_THREADS, 2)
    slab_product(const __grid_constant__ slab_params p) {
    using scales = slab_scales<DTYPE, UNITS>;
    /* With registers to spare, the decoders wait for memory once a window instead of thrice. */
    constexpr bool MANY_SUMS = BATCHES * UNITS > 14;
    extern __shared__ __align__(1024) uint8_t shared[];
    const slab s(p, shared, blockIdx.x);
    const int warp = warp_id();
    if (warp >= SLAB_WARPS) {
        give_up_registers<MANY_SUMS ? 32 : 48>();
        if (warp == COPIER) {
            if (lane_id() < 2)
                prefetch_map(lane_id() ? p.x : p.w);
            start_barriers(p, s);
        }
        if (p.splits > 1)
            cluster_arrive();
        if (warp == COPIER) {
            named_barrier_arrive<SLAB_THREADS>(AT_START);
            copy_stages<UNITS>(p, s, HEAD_START);
        } else {
            if (warp == COPIER + 1 && is_elected())
                prefetch_scales<SLAB_TRAITS>(p, s);
            named_barrier<SLAB_THREADS>(AT_START);
            decode_scales<scales, MANY_SUMS ? 1 : 3>(p, s, warp - COPIER - 1);
        }
        if (p.splits > 1)
            cluster_wait();
        return;
    }
    if (p.splits > 1)
        cluster_arrive();
    s.table.build<DTYPE, SLAB_TRAITS>(p.product.weight, MULTIPLIERS);
    take_registers<MANY_SUMS ? 104 : 96>();
    named_barrier<SLAB_THREADS>(AT_START);
    if (!p.constant_weights)
        wait_for_earlier_kernel();
    const scales first(p.product, s.table, s.first_row, s.rows);
    first.template fill<1, 0>(s.controls.windows[0], s.first_stage, warp);
    named_barrier<MULTIPLIERS>(AMONG_MULTIPLIERS);
    multiplier<DTYPE, BATCHES, UNITS> work(p, s, warp);
    wait_for_earlier_kernel();
    work.multiply_stages(p, s, warp);
    work.finish(p, s, warp);
}

/* The copier finds the block's rows for the other warps. Past the last row tile there are none. */
template <int UNITS>
KB_FN void copy_for_group(const slab_params &p, slab &s, slab_directory &directory) {
    if (lane_id() < 2)
        prefetch_map(lane_id() ? p.x : p.w);
    start_barriers(p, s);
    wait_for_earlier_kernel();
    directory.groups.count(p.range);
    __syncwarp();
    const int row_tile = blockIdx.x / p.slabs;
    const tile_rows own = row_tile < directory.groups.row_tiles(p.range)
                              ? directory.groups.find(p.range, row_tile, SLAB_BATCH)
                              : tile_rows{};
    if (lane_id() == 0)
        directory.own = own;
    __syncwarp();
    named_barrier_arrive<SLAB_THREADS>(AT_START);
    if (!own.count)
        return;
    s.enter_group(p, own);
    copy_stages<UNITS>(p, s, GROUPED_HEAD_START);
}

template <int DTYPE, int UNITS>
__global__ void __launch_bounds__(SLAB_THREADS, 2)
    grouped_slab_product(const __grid_constant__ slab_params p) {
    using scales = slab_scales<DTYPE, UNITS, SLAB_GROUPED_TRAITS>;
    extern __shared__ __align__(1024) uint8_t shared[];
    slab s(p, shared, blockIdx.x % p.slabs);
    auto &directory = *(slab_directory *)(&s.controls + 1);
    const auto has_rows = [&] {
        named_barrier<SLAB_THREADS>(AT_START);
        s.enter_group(p, directory.own);
        return s.x_rows > 0;
    };
    const int warp = warp_id();
    if (warp >= SLAB_WARPS) {
        give_up_registers<48>();
        if (warp == COPIER) {
            copy_for_group<UNITS>(p, s, directory);
        } else if (has_rows()) {
            if (warp == COPIER + 1 && is_elected())
                prefetch_scales<SLAB_GROUPED_TRAITS>(p, s);
            decode_scales<scales, 1>(p, s, warp - COPIER - 1);
        }
        return;
    }
    s.table.build<DTYPE, SLAB_GROUPED_TRAITS>(p.product.weight, MULTIPLIERS);
    take_registers<96>();
    if (!has_rows())
        return;
    wait_for_earlier_kernel();
    const scales first(p.product, s.table, s.first_row, s.rows);
    first.template fill<1, 0>(s.controls.windows[0], 0, warp);
    named_barrier<MULTIPLIERS>(AMONG_MULTIPLIERS);
    multiplier<DTYPE, 1, UNITS> work(p, s, warp);
    work.multiply_stages(p, s, warp);
    work.finish(p, s, warp);
}

} // namespace

#define SLAB_KERNEL(dtype, rows, units)                                                            \
    {                                                                                              \
        (const void *)slab_product<dtype, rows / SLAB_BATCH, units>, "slab" #rows "x" #units,      \
            "slab" #rows "x" #units "_split", dtype, rows / SLAB_BATCH, units                      \
    }
#define GROUPED_KERNEL(dtype, units)                                                               \
    {                                                                                              \
        (const void *)grouped_slab_product<dtype, units>, "slab_grouped", NULL, dtype, 1, units,   \
            true                                                                                   \
    }
#define SLAB_HEIGHTS(dtype, rows)                                                                  \
    SLAB_KERNEL(dtype, rows, 2), SLAB_KERNEL(dtype, rows, 4), SLAB_KERNEL(dtype, rows, 5),         \
        SLAB_KERNEL(dtype, rows, 7), SLAB_KERNEL(dtype, rows, 8)
#define SLAB_KERNELS(dtype)                                                                        \
    SLAB_HEIGHTS(dtype, 8), SLAB_HEIGHTS(dtype, 16), SLAB_KERNEL(dtype, 32, 2),                    \
        SLAB_KERNEL(dtype, 32, 4), GROUPED_KERNEL(dtype, 8)

extern "C" const slab_kernel slab_kernels[] = {SLAB_KERNELS(GPU_F16), SLAB_KERNELS(GPU_BF16), {}};
