/* The pipeline behind every tiled product on tensor cores.
 *
 * It computes the transposed product: the weights are operand A, which may come from registers, so
 * they are decoded once and never written back; x is operand B, whose height is free. A tile is 128
 * output columns by Op::HEIGHT rows of x. Eight consumer warps take 16 columns each. Producer warps
 * fill a ring of stages in turn, a whole stage each, so that their latencies overlap. Blocks are
 * persistent, and the producers run ahead into the next tile.
 *
 * `Op` knows the operands (tile_4bit.cuh, tile_int8.cuh), and its `engine` the instructions that
 * copy and multiply (tile_mma.cu, tile_wgmma.cu). */
#ifndef KBIT_CUDA_TILE_KERNEL_CUH
#define KBIT_CUDA_TILE_KERNEL_CUH

#include "backends/cuda/ptx.cuh"

#include "backends/cuda/tile.h"

constexpr int CONSUMER_WARPS = 8;
constexpr int CONSUMERS = CONSUMER_WARPS * WARP;
constexpr int MOST_PRODUCER_WARPS = (TILE_THREADS - CONSUMERS) / WARP;
constexpr int STAGE_ALIGNMENT = 1024; /* the period of the widest swizzle */

/* Where a byte of a box lies, if its rows have PITCH bytes: as the copy engine spreads the 16-byte
 * pieces of neighbouring rows over the banks. */
template <int PITCH> KB_FN uint32_t swizzled(uint32_t offset) {
    return offset ^ (offset >> 7 & (PITCH / 16 - 1)) << 4;
}

KB_FN void consumer_barrier() {
    asm volatile("bar.sync 1, %0;" ::"n"(CONSUMERS) : "memory");
}

struct tile {
    int group, row, rows, column;
};

template <class Op> struct tile_shared {
    struct alignas(STAGE_ALIGNMENT) stage {
        uint8_t x[Op::STEPS][Op::HEIGHT * TILE_ROW_BYTES];
        uint8_t w[Op::W_BOX_ROWS * Op::W_BOX_BYTES];
    } stages[Op::STAGES];
    typename Op::shared extra;
    uint64_t full[Op::STAGES], empty[Op::STAGES];
    int group_ends[Op::GROUPED ? TILE_MOST_GROUPS : 1]; /* row tiles up to each group's end */
};

/* The tiles and the part of the depth that this block takes. */
template <int HEIGHT> struct schedule {
    static constexpr int BAND = 4; /* row tiles that run together, to share weights in the cache */

    const tile_params &p;
    const int *group_ends;
    int row_tiles, column_tiles;
    int first_stage, end_stage;

    KB_MEMBER schedule(const tile_params &params, const int *ends) : p(params), group_ends(ends) {
        row_tiles = p.offsets ? ends[p.groups - 1] : (p.m + HEIGHT - 1) / HEIGHT;
        column_tiles = (p.width + TILE_WIDTH - 1) / TILE_WIDTH;
        const int part = blockIdx.x % p.splits;
        first_stage = p.stages * part / p.splits;
        end_stage = p.stages * (part + 1) / p.splits;
    }

    static KB_MEMBER int group_start(const tile_params &p, int group) {
        return (int)clamp_i64(p.offsets[group], 0, p.m);
    }

    /* By one warp. */
    static KB_MEMBER void count_row_tiles(const tile_params &p, int *ends) {
        const int share = (p.groups + WARP - 1) / WARP;
        const int first = lane_id() * share;
        const int end = min(first + share, p.groups);
        int count = 0;
        KB_UNROLL_4
        for (int group = first; group < end; group++) {
            const int rows = max(group_start(p, group + 1) - group_start(p, group), 0);
            count += (rows + HEIGHT - 1) / HEIGHT;
            ends[group] = count;
        }
        int through = count;
        for (int distance = 1; distance < WARP; distance *= 2) {
            const int other = __shfl_up_sync(0xffffffffU, through, distance);
            through += lane_id() >= distance ? other : 0;
        }
        for (int group = first; group < end; group++)
            ends[group] += through - count;
    }

    KB_MEMBER tile at(int index) const {
        const int band = index / (BAND * column_tiles);
        const int within = index - band * BAND * column_tiles;
        const int band_tiles = min(BAND, row_tiles - band * BAND);
        int row_tile = band * BAND + within % band_tiles;
        tile t = {0, 0, 0, within / band_tiles * TILE_WIDTH};
        int end = p.m;
        if (p.offsets) {
            for (int last = p.groups - 1; t.group < last;) {
                const int middle = (t.group + last) / 2;
                if (group_ends[middle] > row_tile)
                    last = middle;
                else
                    t.group = middle + 1;
            }
            row_tile -= t.group ? group_ends[t.group - 1] : 0;
            t.row = group_start(p, t.group);
            end = group_start(p, t.group + 1);
        }
        t.row += row_tile * HEIGHT;
        t.rows = min(end - t.row, HEIGHT);
        return t;
    }

    template <class Visit> KB_MEMBER void for_each_tile(Visit visit) const {
        for (int index = blockIdx.x / p.splits; index < row_tiles * column_tiles;
             index += gridDim.x / p.splits)
            visit(at(index));
    }
};

/* A place in the ring of stages. */
template <int STAGES> struct ring_position {
    int slot;
    uint32_t parity;

    KB_MEMBER void advance(int slots) {
        slot += slots;
        if (slot >= STAGES) {
            slot -= STAGES;
            parity ^= 1;
        }
    }
};

template <class Op> KB_FN void produce(const tile_params &p, tile_shared<Op> &shared, int warp) {
    using engine = typename Op::engine;
    /* More warps than stages could get a whole lap ahead, which parities cannot tell. */
    constexpr int WARPS = Op::STAGES < MOST_PRODUCER_WARPS ? Op::STAGES : MOST_PRODUCER_WARPS;
    const schedule<Op::HEIGHT> work(p, shared.group_ends);
    ring_position<Op::STAGES> ring = {warp, 1};
    bool waited = !p.constant_weights;
    int skip = warp;
    work.for_each_tile([&](const tile &t) {
        int stage = work.first_stage + skip;
        for (; warp < WARPS && stage < work.end_stage; stage += WARPS, ring.advance(WARPS)) {
            auto &buffer = shared.stages[ring.slot];
            uint64_t *full = &shared.full[ring.slot];
            barrier_wait(&shared.empty[ring.slot], ring.parity);
            engine::begin_copies(full, sizeof buffer);
            const int2 corner = Op::weight_box(p, t, stage);
            engine::template copy_box<Op::W_BOX_ROWS, Op::W_BOX_BYTES>(p.w, corner, buffer.w, full);
            if (!waited) {
                Op::prepare_stage(p, t, stage, shared.extra, ring.slot);
                wait_for_inputs();
            }
            KB_UNROLL
            for (int step = 0; step < Op::STEPS; step++)
                engine::template copy_box<Op::HEIGHT, TILE_ROW_BYTES>(
                    p.x, make_int2((stage * Op::STEPS + step) * TILE_ROW_BYTES, t.row),
                    buffer.x[step], full);
            if (waited)
                Op::prepare_stage(p, t, stage, shared.extra, ring.slot);
            waited = true;
            engine::end_copies(full);
            barrier_arrive_warp(full);
        }
        skip = stage - work.end_stage;
        if (p.splits > 1)
            engine::join_split();
    });
}

template <class Op> KB_FN void consume(const tile_params &p, tile_shared<Op> &shared) {
    using engine = typename Op::engine;
    if (p.constant_weights)
        wait_for_inputs();
    const schedule<Op::HEIGHT> work(p, shared.group_ends);
    const Op op(p, shared.extra);
    ring_position<Op::STAGES> ring = {0, 0};
    work.for_each_tile([&](const tile &t) {
        typename Op::sum_type sums[Op::HEIGHT / 2];
        KB_UNROLL
        for (int i = 0; i < Op::HEIGHT / 2; i++)
            sums[i] = 0;
        /* A stage is in use until the multiplications that it started have finished. */
        int in_use = -1;
        const auto release = [&] {
            if (in_use >= 0)
                barrier_arrive_warp(&shared.empty[in_use]);
        };
        KB_NO_UNROLL
        for (int stage = work.first_stage; stage < work.end_stage; stage++, ring.advance(1)) {
            barrier_wait(&shared.full[ring.slot], ring.parity);
            op.multiply_stage(shared.stages[ring.slot], shared.extra, ring.slot, sums, release);
            in_use = ring.slot;
        }
        engine::finish_multiplying(sums);
        release();
        /* A bit for each eight rows of x that this block stores. */
        uint32_t owned = ~0U;
        if (p.splits > 1)
            owned = engine::add_splits(p.splits, sums, shared.stages);
        op.store(p, t, shared.extra, sums, owned);
    });
}

template <class Op> KB_FN void run_tiles(const tile_params &p) {
    using engine = typename Op::engine;
    extern __shared__ __align__(STAGE_ALIGNMENT) uint8_t shared_bytes[];
    tile_shared<Op> &shared = *(tile_shared<Op> *)shared_bytes;
    if (threadIdx.x < Op::STAGES) {
        barrier_init(&shared.full[threadIdx.x], 1);
        barrier_init(&shared.empty[threadIdx.x], CONSUMER_WARPS);
        engine::start(p);
    }
    Op::start(p, shared.extra);
    if (!p.constant_weights)
        wait_for_inputs();
    const int warp = warp_id();
    if (Op::GROUPED && p.offsets && warp == 0)
        schedule<Op::HEIGHT>::count_row_tiles(p, shared.group_ends);
    __syncthreads();
    if (warp >= CONSUMER_WARPS) {
        engine::template become_producer<Op::RESIDENT>();
        produce(p, shared, warp - CONSUMER_WARPS);
    } else {
        engine::template become_consumer<Op::RESIDENT>();
        consume(p, shared);
    }
}

/* Stores 16-bit results. pairs(octet) gives this lane's two neighbouring columns, for the two rows
 * that it holds among those eight; all lanes call it. */
template <int HEIGHT, class Pairs>
KB_FN void store_pairs(void *y, int64_t ld, int width, const tile &t, int column, uint32_t owned,
                       Pairs pairs) {
    const int row = 2 * lane_in_quad();
    uint16_t *at = (uint16_t *)y + (t.row + row) * ld + column;
    const int rows = column < width ? t.rows - row : 0;
    const auto store_all = [&](auto store) {
        KB_UNROLL
        for (int octet = 0; octet < HEIGHT / 8; octet++, at += 8 * ld) {
            const uint2 values = pairs(octet);
            const bool mine = owned >> octet & 1;
            if (mine && 8 * octet < rows)
                store(at, values.x);
            if (mine && 8 * octet + 1 < rows)
                store(at + ld, values.y);
        }
    };
    if (is_aligned(y, 4) && (ld | width) % 2 == 0) {
        store_all([](uint16_t *to, uint32_t pair) { *(uint32_t *)to = pair; });
    } else {
        store_all([&](uint16_t *to, uint32_t pair) {
            to[0] = (uint16_t)pair;
            if (column + 1 < width)
                to[1] = (uint16_t)(pair >> 16);
        });
    }
}

template <class Op>
__global__ void __launch_bounds__(TILE_THREADS, Op::RESIDENT)
    tile_product(const __grid_constant__ tile_params params) {
#if __CUDA_ARCH__ >= 800
    run_tiles<Op>(params);
#endif
}

/* One entry of a list of tile kernels; the last arguments spell its Op. */
#define TILE_KERNEL(name, ...)                                                                     \
    {                                                                                              \
        (const void *)tile_product<__VA_ARGS__>, name, name "_split", __VA_ARGS__::OP,             \
            __VA_ARGS__::HEIGHT, __VA_ARGS__::STAGE_DEPTH, __VA_ARGS__::W_BOX_ROWS,                \
            __VA_ARGS__::W_BOX_BYTES, sizeof(tile_shared<__VA_ARGS__>), __VA_ARGS__::RESIDENT      \
    }

/* How a kernel uses shared memory. A stage has STEPS steps of 128 bytes of x. */
template <class Engine, int HEIGHT_, int STEPS_, int STAGES_, int RESIDENT_> struct tile_shape {
    using engine = Engine;
    static constexpr int HEIGHT = HEIGHT_, STEPS = STEPS_, STAGES = STAGES_, RESIDENT = RESIDENT_;
};

#endif
