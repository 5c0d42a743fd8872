/* The pipeline behind every tiled product on tensor cores.
 *
 * It computes the transposed product: the weights are operand A, which may come from registers, so
 * they are decoded once and never written back; x is operand B, whose height is free. A tile is 128
 * output columns by up to Op::HEIGHT rows of x. Eight consumer warps take 16 columns each. Of the
 * four producer warps, Op::COPY_WARPS fill a ring of stages in turn, and the others assist the Op.
 * Blocks are persistent, and the producers run ahead into the next tile. K may be split among the
 * blocks of a cluster, or as stream_k/parts.cuh describes.
 *
 * `Op` knows the operands (op_4bit.cuh, op_int8.cuh), and its `engine` the instructions
 * that copy and multiply (mma.cu, wgmma.cu). */
#ifndef KBIT_CUDA_TILE_PIPELINE_CUH
#define KBIT_CUDA_TILE_PIPELINE_CUH

#include "backends/cuda/tile/schedule.cuh"

constexpr int CONSUMER_WARPS = 8;
constexpr int CONSUMERS = CONSUMER_WARPS * WARP;
constexpr int PRODUCER_WARPS = (TILE_THREADS - CONSUMERS) / WARP;
/* Memory serves requests in no order. So a block asks only for this many stages until the first has
 * come: behind a whole ring of copies, that one and the first scales would take 2 µs longer. */
constexpr int FIRST_STAGES = 2;
constexpr int STAGE_ALIGNMENT = 1024; /* the period of the widest swizzle */

enum { AT_START = 1, AMONG_PRODUCERS, AMONG_CONSUMERS, AMONG_WARP_PAIRS };

KB_FN void warp_pair_barrier(int warp) {
    named_barrier<2 * WARP>(AMONG_WARP_PAIRS + warp / 2);
}

KB_FN void consumer_barrier() {
    named_barrier<CONSUMERS>(AMONG_CONSUMERS);
}

template <class Engine> KB_FN void arrive_for_warp(uint64_t *barrier, bool condition) {
    __syncwarp();
    barrier_arrive_if(barrier, condition && lane_id() < Engine::ARRIVALS);
}

template <class Op> struct tile_shared {
    struct alignas(STAGE_ALIGNMENT) stage {
        uint8_t x[Op::X_BOXES][Op::HEIGHT * TILE_ROW_BYTES];
        uint8_t w[Op::W_BOX_ROWS * Op::W_BOX_BYTES];
    } stages[Op::STAGES];
    typename Op::shared extra;
    uint64_t full[Op::STAGES], empty[Op::STAGES];
    uint64_t received; /* the sums from the other blocks of a split */
    group_directory<Op::HEIGHT> groups;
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

template <class Op>
KB_FN void copy_stages(const tile_params &p, const schedule<Op::HEIGHT> &work,
                       tile_shared<Op> &shared, int warp) {
    using engine = typename Op::engine;
    /* More warps than stages could get a whole lap ahead, which parities cannot tell. */
    static_assert(Op::COPY_WARPS <= Op::STAGES && FIRST_STAGES < Op::STAGES);
    const auto copy_weights = [&](const tile &t, int stage, int slot) {
        engine::begin_copies(&shared.full[slot], sizeof shared.stages[slot].w +
                                                     Op::X_BOXES * p.tile_rows * TILE_ROW_BYTES);
        engine::template copy_box<Op::W_BOX_ROWS, Op::W_BOX_BYTES>(
            p.w, Op::weight_box(p, t, stage), shared.stages[slot].w, &shared.full[slot]);
    };
    ring_position<Op::STAGES> ring = {warp, 1};
    bool waited = p.range.offsets != nullptr;
    int skip = warp;
    bool is_first = Op::COPY_WARPS == 1;
    work.for_each_tile([&](const tile &t) {
        int stage = t.first_stage + skip;
        int copied_until = 0;
        if (!waited) {
            /* While the kernel before this one ends, the first weights can be on their way. */
            const int ahead = is_first && !p.constant_weights ? FIRST_STAGES : Op::STAGES;
            const int end = min(t.first_stage + ahead, t.end_stage);
            for (int early = stage; early < end; early += Op::COPY_WARPS) {
                if (p.constant_weights)
                    copy_weights(t, early, early - t.first_stage);
                else
                    engine::prefetch_box(p.w, Op::weight_box(p, t, early));
            }
            copied_until = p.constant_weights ? end : 0;
            wait_for_inputs();
            waited = true;
        }
        KB_NO_UNROLL
        for (; stage < t.end_stage; stage += Op::COPY_WARPS, ring.advance(Op::COPY_WARPS)) {
            uint64_t *full = &shared.full[ring.slot];
            barrier_wait(&shared.empty[ring.slot], ring.parity);
            if (is_first && stage == t.first_stage + FIRST_STAGES)
                barrier_wait(&shared.full[0], 0);
            if (stage >= copied_until)
                copy_weights(t, stage, ring.slot);
            KB_UNROLL
            for (int box = 0; box < Op::X_BOXES; box++)
                engine::template copy_box<Op::HEIGHT, TILE_ROW_BYTES>(
                    p.x, make_int2((stage * Op::X_BOXES + box) * TILE_ROW_BYTES, t.row),
                    shared.stages[ring.slot].x[box], full);
            engine::end_copies(full);
            arrive_for_warp<engine>(full, true);
        }
        skip = stage - t.end_stage;
        is_first = false;
        if constexpr (Op::TAKES_TERM) {
            static_assert(Op::COPY_WARPS == 1);
            KB_NO_UNROLL
            for (int i = 0; i < t.term_stages(p); i++, ring.advance(1)) {
                barrier_wait(&shared.empty[ring.slot], ring.parity);
                Op::term::copy(p, t, i, shared.stages[ring.slot], &shared.full[ring.slot]);
                arrive_for_warp<engine>(&shared.full[ring.slot], true);
            }
        }
    });
}

/* The producers ask for their first data while the consumers make their tables. */
template <class Op> KB_FN void produce(const tile_params &p, tile_shared<Op> &shared, int warp) {
    if (warp == 0) {
        if (lane_id() == 0) {
            KB_UNROLL
            for (int i = 0; i < Op::STAGES; i++) {
                barrier_init(&shared.full[i], Op::engine::ARRIVALS);
                barrier_init(&shared.empty[i], CONSUMER_WARPS * Op::engine::ARRIVALS);
            }
            barrier_init(&shared.received, 1);
            Op::start_barriers(shared.extra);
        }
        Op::engine::start(p);
        if (Op::GROUPED && p.range.offsets) {
            wait_for_inputs();
            shared.groups.count(p.range);
        }
    }
    named_barrier<PRODUCER_WARPS * WARP>(AMONG_PRODUCERS);
    const schedule<Op::HEIGHT> work(p, shared.groups);
    if (warp < Op::COPY_WARPS) {
        named_barrier_arrive<TILE_THREADS>(AT_START);
        copy_stages(p, work, shared, warp);
    } else {
        Op::prefetch(p, work);
        named_barrier<TILE_THREADS>(AT_START);
        Op::assist(p, work, shared.extra);
    }
    if (p.splits > 1)
        work.for_each_tile([](const tile &) { Op::engine::join_split(); });
}

/* A consumer warp's way through the stages. Each stage it advances once, and releases the stage
 * before once the multiplications that read it have finished. */
template <class Op> struct stage_cursor {
    tile_shared<Op> &shared;
    ring_position<Op::STAGES> ring = {Op::STAGES - 1, 1};
    int stages_left = 0; /* of this tile, after the current one */
    int earlier = -1;

    KB_MEMBER const auto &stage() const {
        return shared.stages[ring.slot];
    }

    /* Waits for the tile's next stage, or stays if there is none. */
    KB_MEMBER bool advance() {
        if (--stages_left < 0)
            return false;
        ring.advance(1);
        barrier_wait(&shared.full[ring.slot], ring.parity);
        return true;
    }

    KB_MEMBER void release_earlier() {
        arrive_for_warp<typename Op::engine>(&shared.empty[earlier], earlier >= 0);
    }
};

template <class Op> KB_FN void consume(const tile_params &p, tile_shared<Op> &shared) {
    using engine = typename Op::engine;
    Op::make_tables(p, shared.extra);
    named_barrier<TILE_THREADS>(AT_START);
    wait_for_inputs();
    const schedule<Op::HEIGHT> work(p, shared.groups);
    Op op(p, shared.extra);
    stage_cursor<Op> cursor = {shared};
    work.for_each_tile([&](const tile &t) {
        typename Op::sum_type sums[Op::HEIGHT / 2];
        KB_UNROLL
        for (int i = 0; i < Op::HEIGHT / 2; i++)
            sums[i] = 0;
        cursor.stages_left = t.end_stage - t.first_stage;
        cursor.earlier = -1;
        cursor.advance();
        op.begin_tile(p, cursor.stage(), shared.extra);
        KB_NO_UNROLL
        do {
            const int slot = cursor.ring.slot;
            op.multiply_stage(p, cursor, shared.extra, sums);
            cursor.earlier = slot;
        } while (cursor.stages_left >= 0);
        engine::finish_multiplying(sums);
        cursor.release_earlier();
        if constexpr (Op::TAKES_TERM) {
            KB_NO_UNROLL
            for (int i = 0; i < t.term_stages(p); i++) {
                cursor.stages_left = 1;
                cursor.advance();
                Op::term::multiply(cursor.stage(), op.own_column(), sums);
                cursor.earlier = cursor.ring.slot;
                cursor.release_earlier();
            }
        }
        /* A bit for each eight rows of x that this block stores. */
        uint32_t owned = ~0U;
        if (p.splits > 1) {
            owned = engine::add_splits(p.splits, sums, shared.stages, &shared.received);
        } else if constexpr (Op::RELAY_REGISTERS > 0) {
            using relay = sum_relay<CONSUMER_WARPS, Op::HEIGHT / 2, Op::RELAY_REGISTERS>;
            owned = relay{p.cut, op.warp}.complete(t, p.stages, sums) ? owned : 0;
        }
        op.store(p, t, shared.extra, sums, owned);
        /* Or else the assembler takes the whole loop for divergent, and it runs a tenth slower. */
        __syncwarp();
    });
}

template <class Op> KB_FN void run_tiles(const tile_params &p) {
    using engine = typename Op::engine;
    extern __shared__ __align__(STAGE_ALIGNMENT) uint8_t shared_bytes[];
    tile_shared<Op> &shared = *(tile_shared<Op> *)shared_bytes;
    const int warp = warp_id();
    if (warp >= CONSUMER_WARPS) {
        engine::template become_producer<Op::RESIDENT>();
        produce(p, shared, warp - CONSUMER_WARPS);
    } else {
        engine::template become_consumer<Op::RESIDENT>();
        consume(p, shared);
    }
}

/* Two neighbouring columns of a row. 16-bit results are made packed, as a word. */
template <class Value> struct alignas(2 * sizeof(Value)) value_pair { Value first, second; };

KB_FN value_pair<uint16_t> as_halves(uint32_t word) {
    return *(const value_pair<uint16_t> *)&word;
}

/* pairs(octet, out) gives this lane's pair for the two rows that it holds among those eight; all
 * lanes call it. */
template <int HEIGHT, class Value, class Pairs>
KB_FN void store_pairs(Value *y, int64_t ld, int width, const tile &t, int column, uint32_t owned,
                       Pairs pairs) {
    using pair = value_pair<Value>;
    const int row = 2 * lane_in_quad();
    Value *at = y + (t.row + row) * ld + column;
    const int rows = column < width ? t.rows - row : 0;
    const auto store_all = [&](auto store) {
        KB_UNROLL
        for (int octet = 0; octet < HEIGHT / 8; octet++, at += 8 * ld) {
            pair values[2];
            pairs(octet, values);
            KB_UNROLL
            for (int i = 0; i < 2; i++)
                if ((owned >> octet & 1) && 8 * octet + i < rows)
                    store(at + i * ld, values[i]);
        }
    };
    if (is_aligned(y, sizeof(pair)) && (ld | width) % 2 == 0) {
        store_all([](Value *to, pair values) { *(pair *)to = values; });
    } else {
        store_all([&](Value *to, pair values) {
            to[0] = values.first;
            if (column + 1 < width)
                to[1] = values.second;
        });
    }
}

template <class Op>
__global__ void __launch_bounds__(TILE_THREADS, Op::RESIDENT)
    tile_product(const __grid_constant__ tile_params params) {
    static_assert(sizeof(tile_shared<Op>) <= Op::engine::template SHARED_BYTES<Op::RESIDENT>);
#if __CUDA_ARCH__ >= 800
    run_tiles<Op>(params);
#endif
}

/* One entry of a list of tile kernels; the last arguments spell its Op. */
#define TILE_KERNEL(name, ...)                                                                     \
    {                                                                                              \
        (const void *)tile_product<__VA_ARGS__>, KERNEL_NAMES(name), __VA_ARGS__::OP,              \
            __VA_ARGS__::TRAITS, __VA_ARGS__::LEAST_SPAN_SHIFT, __VA_ARGS__::TAKES_RUNS,           \
            __VA_ARGS__::HEIGHT, __VA_ARGS__::STAGE_K, __VA_ARGS__::W_BOX_ROWS,                    \
            __VA_ARGS__::W_BOX_BYTES, sizeof(tile_shared<__VA_ARGS__>), __VA_ARGS__::RESIDENT      \
    }

/* How a kernel uses shared memory. A stage has STEPS steps along K. */
template <class Engine, int HEIGHT_, int STEPS_, int STAGES_, int RESIDENT_> struct tile_shape {
    using engine = Engine;
    /* An Op with decoded weights has its own. */
    static constexpr uint32_t TRAITS = 0;
    static constexpr int LEAST_SPAN_SHIFT = 0;
    static constexpr bool TAKES_RUNS = false, TAKES_TERM = false;
    static constexpr int RELAY_REGISTERS = 0; /* none: its sums are never relayed */
    static constexpr int HEIGHT = HEIGHT_, STEPS = STEPS_, STAGES = STAGES_, RESIDENT = RESIDENT_;
};

#endif
