/* x · Wᵀ for up to 32 rows of x on Hopper, at the speed at which the weights can be read.
 *
 * W is [N, K], as stored. A block owns a slab of consecutive weight rows, as many as its share, or
 * a part of the slab's K if it is in a cluster. One warp has TMA fill a ring of stages, each with
 * 128 bytes of every row, and three decode the scales. Each of the other eight takes 16 of those
 * bytes for all the rows, so that x is read once: the order along K is free, and ldmatrix gives a
 * lane four bytes of a row, which match neighbouring values of x. Several weights may share a
 * launch, each with its own blocks.
 *
 * A block takes half a multiprocessor. The next kernel can then start beside it, build its table
 * and ask for its weights, and memory stays busy between the two.
 *
 * With groups, a block takes a slab for one row tile of one group, and two such blocks share a
 * multiprocessor. The grid has room for the most row tiles that the offsets could give. */
#include "backends/cuda/slab/multiplier.cuh"

namespace {

/* Stages that a block asks for while the kernel before it ends. More would hold up the first. */
constexpr int HEAD_START = 2;
constexpr int GROUPED_HEAD_START = 3;
/* The next kernel may start when this many are left to copy. Any sooner, its requests would hold up
 * this one's. Any later, some blocks have ended, and two of its own land on one multiprocessor. */
constexpr int HANDOVER = 2;

template <class Shape> KB_FN void copy_stages(const slab &s, int head_start) {
    const slab_params &p = s.p;
    const auto corner = [&](int stage) {
        return make_int2((s.first_stage + stage) * SLAB_BOX_BYTES, s.first_row);
    };
    const auto copy_weights = [&](int stage, int slot) {
        load_box_once(s.part.w, corner(stage), s.slot_address<Shape>(slot), &s.controls.full[slot]);
    };
    const int early = p.constant_weights ? min((int)p.slots, s.stages) : 0;
    KB_NO_UNROLL
    for (int stage = 0; stage < min(max(head_start, early), s.stages); stage++) {
        if (!is_elected())
            continue;
        if (stage < early)
            copy_weights(stage, stage);
        else
            prefetch_box_to_l2(s.part.w, corner(stage));
    }
    wait_for_earlier_kernel();
    const int handover = max(s.stages - 1 - HANDOVER, 0);
    slot_cursor ring = {0, 1};
    KB_NO_UNROLL
    for (int stage = 0; stage < s.stages; stage++, ring.advance(p)) {
        barrier_wait(&s.controls.empty[ring.slot], ring.parity);
        if (is_elected()) {
            barrier_arrive_expecting(&s.controls.full[ring.slot], s.part.copy_bytes);
            if (stage >= early)
                copy_weights(stage, ring.slot);
            load_box(p.x,
                     make_int3(0, s.first_x_row,
                               (s.first_stage + stage) * (Shape::STAGE_K / SLAB_STEP_K)),
                     s.slot_address<Shape>(ring.slot) + Shape::UNITS * UNIT_BYTES,
                     &s.controls.full[ring.slot]);
        }
        if (stage == handover)
            let_next_kernel_start();
    }
}

/* Each block of a cluster asks for its share of the slab's scales. */
template <class Shape> KB_FN void prefetch_scales(const slab &s) {
    const uint32_t first = block_at(s.part.scales, {s.first_row, 0});
    const uint32_t count =
        (block_at(s.part.scales, {s.first_row + s.rows, 0}) - first) / s.p.splits;
    scale_decoder<Shape::TRAITS>::prefetch(
        s.part.weight, first + s.rank * count, count,
        [](const void *at, uint32_t bytes) { prefetch_range(at, bytes); });
}

template <class Shape> KB_FN void start_copier(const slab &s) {
    if (lane_id() < 2)
        prefetch_map(lane_id() ? s.p.x : s.part.w);
    if (lane_id() < s.p.slots) {
        barrier_init(&s.controls.full[lane_id()], 1 + slab_scales<Shape>::ARRIVALS);
        barrier_init(&s.controls.empty[lane_id()], SLAB_WARPS);
    }
    if (lane_id() == 0)
        barrier_init(&s.controls.received, 1);
    publish_barriers();
    __syncwarp();
}

template <class Shape> KB_FN void multiply(const slab &s, int warp) {
    if (!s.p.constant_weights)
        wait_for_earlier_kernel();
    slab_scales<Shape>::decode_first(s, warp);
    named_barrier<MULTIPLIERS>(AMONG_MULTIPLIERS);
    multiplier<Shape> work(s, warp);
    work.multiply_stages(s, warp);
    work.finish(s, warp);
}

/* The start of a slab_params, for a kernel that takes one product. A launch copies only this. */
struct alignas(slab_params) one_part {
    uint8_t bytes[sizeof(slab_params) - (SLAB_MOST_PARTS - 1) * sizeof(slab_part)];
};

template <class Shape>
using params_for = std::conditional_t<SLAB_HAS_WINDOWS(Shape::TRAITS), one_part, slab_params>;

template <class Shape>
__global__ void __launch_bounds__(SLAB_THREADS, 2)
    slab_product(const __grid_constant__ params_for<Shape> params) {
    const slab_params &p = (const slab_params &)params;
    extern __shared__ __align__(1024) uint8_t shared[];
    const slab s(p, SLAB_HAS_WINDOWS(Shape::TRAITS) ? p.parts[0] : part_of(p, blockIdx.x), shared,
                 blockIdx.x);
    const int warp = warp_id();
    if (warp >= SLAB_WARPS) {
        give_up_registers<Shape::MANY_SUMS ? 32 : 48>();
        if (warp == COPIER)
            start_copier<Shape>(s);
        if (p.splits > 1)
            cluster_arrive();
        if (warp == COPIER) {
            named_barrier_arrive<SLAB_THREADS>(AT_START);
            copy_stages<Shape>(s, HEAD_START);
        } else {
            if (warp == COPIER + 1 && is_elected())
                prefetch_scales<Shape>(s);
            named_barrier<SLAB_THREADS>(AT_START);
            if (!p.constant_weights)
                wait_for_earlier_kernel();
            slab_scales<Shape>::decode_rest(s, warp - COPIER - 1);
        }
        if (p.splits > 1)
            cluster_wait();
        return;
    }
    if (p.splits > 1)
        cluster_arrive();
    s.table<Shape>().template build<Shape::DTYPE>(s.part.weight, MULTIPLIERS);
    take_registers<Shape::MANY_SUMS ? 104 : 96>();
    named_barrier<SLAB_THREADS>(AT_START);
    multiply<Shape>(s, warp);
}

/* The copier finds the block's rows for the other warps. Past the last row tile there are none. */
template <class Shape> KB_FN void copy_for_group(slab &s, slab_directory &directory) {
    const slab_params &p = s.p;
    start_copier<Shape>(s);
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
    s.enter_group(own);
    copy_stages<Shape>(s, GROUPED_HEAD_START);
}

template <class Shape>
__global__ void __launch_bounds__(SLAB_THREADS, 2)
    grouped_slab_product(const __grid_constant__ one_part params) {
    const slab_params &p = (const slab_params &)params;
    extern __shared__ __align__(1024) uint8_t shared[];
    slab s(p, p.parts[0], shared, blockIdx.x % p.slabs);
    auto &directory = *(slab_directory *)(&s.controls + 1);
    const auto has_rows = [&] {
        named_barrier<SLAB_THREADS>(AT_START);
        s.enter_group(directory.own);
        wait_for_earlier_kernel();
        return s.x_rows > 0;
    };
    const int warp = warp_id();
    if (warp >= SLAB_WARPS) {
        give_up_registers<48>();
        if (warp == COPIER) {
            copy_for_group<Shape>(s, directory);
        } else if (has_rows()) {
            if (warp == COPIER + 1 && is_elected())
                prefetch_scales<Shape>(s);
            slab_scales<Shape>::decode_rest(s, warp - COPIER - 1);
        }
        return;
    }
    s.table<Shape>().template build<Shape::DTYPE>(s.part.weight, MULTIPLIERS);
    take_registers<96>();
    if (has_rows())
        multiply<Shape>(s, warp);
}

/* The decoders have no registers for nested offsets, beside a run of scales. */
constexpr uint32_t STAGED_TRAITS = CUDA_NIBBLE_TRAITS & ~TRAIT_NESTED_OFFSETS;

} // namespace

#define SLAB_KERNEL(suffix, dtype, traits, rows, units)                                            \
    {                                                                                              \
        (const void *)slab_product<slab_shape<dtype, traits, rows / SLAB_BATCH, units>>,           \
            "slab" #rows "x" #units suffix, "slab" #rows "x" #units suffix "_split", dtype,        \
            traits, rows / SLAB_BATCH, units                                                       \
    }
#define GROUPED_KERNEL(suffix, dtype, traits)                                                      \
    {                                                                                              \
        (const void *)grouped_slab_product<slab_shape<dtype, traits, 1, 8>>,                       \
            "slab_grouped" suffix, NULL, dtype, traits, 1, 8, true                                 \
    }
#define USUAL_KERNELS(...)                                                                         \
    SLAB_KERNEL(__VA_ARGS__, 2), SLAB_KERNEL(__VA_ARGS__, 4), SLAB_KERNEL(__VA_ARGS__, 7)
#define FEWER_KERNELS(...)                                                                         \
    USUAL_KERNELS(__VA_ARGS__, 8), USUAL_KERNELS(__VA_ARGS__, 16), GROUPED_KERNEL(__VA_ARGS__)
#define ALL_HEIGHTS(...)                                                                           \
    USUAL_KERNELS(__VA_ARGS__), SLAB_KERNEL(__VA_ARGS__, 5), SLAB_KERNEL(__VA_ARGS__, 8)
#define TALL_KERNELS(...) SLAB_KERNEL(__VA_ARGS__, 32, 2), SLAB_KERNEL(__VA_ARGS__, 32, 4)
#define SLAB_KERNELS(dtype)                                                                        \
    ALL_HEIGHTS("", dtype, 0, 8), ALL_HEIGHTS("", dtype, 0, 16), TALL_KERNELS("", dtype, 0),       \
        GROUPED_KERNEL("", dtype, TRAIT_NESTED_OFFSETS),                                           \
        FEWER_KERNELS("_staged", dtype, STAGED_TRAITS),                                            \
        TALL_KERNELS("_staged", dtype, STAGED_TRAITS),                                             \
        FEWER_KERNELS("_zeros", dtype, CUDA_ZERO_POINT_TRAITS),                                    \
        FEWER_KERNELS("_bytes", dtype, CUDA_BYTE_TRAITS)

extern "C" const slab_kernel slab_kernels[] = {SLAB_KERNELS(GPU_F16), SLAB_KERNELS(GPU_BF16), {}};
