/* x · Wᵀ in tiles, for GPUs without wgmma. reader.cuh has the layout of the weights.
 *
 * stream_k/parts.cuh gives a block its parts of tiles. Each warp has its own weight rows, or its
 * own stretch of the part's K, and all the tile's rows of x: so a weight is decoded once, and a
 * load of x from shared memory feeds several mma. Two stages of x take turns there. The warps on
 * one stretch wait only for each other, so while they issue their loads, those on another multiply.
 */
#include "backends/cuda/direct/row_reader.cuh"
#include "backends/cuda/stream_k/parts.cuh"
#include "backends/gpu/kernels/groups.h"

namespace {

constexpr int ROW_CHUNKS = DIRECT_STEP_K / 8; /* of 16 bytes, in a step of one row of x */

enum { AMONG_ALL = 1, WITHIN_STRETCH };

/* Warps ACROSS the columns, each with the reader's rows, times warps ALONG K. */
template <class Reader, int HEIGHT_, int ACROSS_, int ALONG_> struct gemm_shape {
    using reader = Reader;
    static constexpr int HEIGHT = HEIGHT_, ACROSS = ACROSS_, ALONG = ALONG_;
    static constexpr int UNITS = Reader::UNITS, BATCHES = HEIGHT / 8;
    static constexpr int WIDTH = ACROSS * UNITS * 16, THREADS = ACROSS * ALONG * WARP;

    using relay = sum_relay<ACROSS, 4 * BATCHES * UNITS, (THREADS > 256 ? 96 : 160)>;

    struct shared {
        table_for<Reader::TRAITS> table;
        union {
            uint4 x[ALONG][2][HEIGHT][ROW_CHUNKS];
            float4 partial[ALONG > 1 ? ALONG - 1 : 1][ALONG > 1 ? BATCHES *UNITS : 1]
                          [ACROSS * WARP];
        };
    };
};

/* Keeps apart in the banks the eight chunks that are read together: every fourth, of two rows. */
KB_FN int chunk_place(int row, int chunk) {
    return chunk ^ (chunk >> 3 << 1) ^ (row & 1);
}

/* Moves stages of x to shared memory, with zeros past K. Rows past the tile's may be stale, and
 * their sums are dropped. Turing has no cp.async, so there a stage waits in registers. */
template <class Shape> struct x_copier {
    static constexpr int ROWS_AT_ONCE = Shape::ACROSS * WARP / ROW_CHUNKS;
    static constexpr int COPIES = Shape::HEIGHT / ROWS_AT_ONCE;
    static constexpr bool TURING = Shape::reader::TURING;
    static_assert(Shape::HEIGHT % ROWS_AT_ONCE == 0 && ROWS_AT_ONCE % 2 == 0);

    const matmul_params &p;
    const uint16_t *from;
    int rows_left, k_left, place;
    uint4 held[TURING ? COPIES : 1];

    KB_MEMBER x_copier(const matmul_params &product, const row_tile &rows, int step) : p(product) {
        const int row = threadIdx.x / ROW_CHUNKS % ROWS_AT_ONCE, chunk = threadIdx.x % ROW_CHUNKS;
        const int k = step * DIRECT_STEP_K + chunk * 8;
        from = (const uint16_t *)p.x + (rows.first + row) * p.ld_x + k;
        rows_left = rows.count - row;
        k_left = (int)p.k - k;
        place = kept_in_register(row * ROW_CHUNKS + chunk_place(row, chunk));
    }

    KB_MEMBER void start(uint4 *stage, bool wanted) {
        const int rows = wanted ? rows_left : 0;
        /* Or else the compiler would keep the address of every row in registers. */
        asm volatile("" : "+l"(from));
        KB_UNROLL
        for (int i = 0; i < COPIES; i++) {
            const uint4 *chunk = (const uint4 *)(from + (int64_t)i * ROWS_AT_ONCE * p.ld_x);
            const bool inside = i * ROWS_AT_ONCE < rows;
            if constexpr (TURING)
                held[i] = inside && k_left > 0 ? __ldcg(chunk) : make_uint4(0, 0, 0, 0);
            else
                copy_async_if(inside, shared_address(stage + place + i * ROWS_AT_ONCE * ROW_CHUNKS),
                              chunk, k_left > 0 ? sizeof(uint4) : 0);
        }
        from += DIRECT_STEP_K;
        k_left -= DIRECT_STEP_K;
    }

    KB_MEMBER void finish(uint4 *stage) const {
        if constexpr (TURING) {
            KB_UNROLL
            for (int i = 0; i < COPIES; i++)
                stage[place + i * ROWS_AT_ONCE * ROW_CHUNKS] = held[i];
        } else {
            asm volatile("cp.async.wait_all;" ::: "memory");
        }
    }
};

/* The first warps along K add the others' sums to their own, in their order. */
template <class Shape>
KB_FN void add_along(typename Shape::shared &shared, int along,
                     float (&sums)[Shape::BATCHES][Shape::UNITS][4]) {
    const int thread = threadIdx.x % (Shape::ACROSS * WARP);
    named_barrier<Shape::THREADS>(AMONG_ALL);
    KB_UNROLL
    for (int i = 0; i < Shape::BATCHES * Shape::UNITS && along > 0; i++) {
        const float *sum = sums[i / Shape::UNITS][i % Shape::UNITS];
        shared.partial[along - 1][i][thread] = make_float4(sum[0], sum[1], sum[2], sum[3]);
    }
    named_barrier<Shape::THREADS>(AMONG_ALL);
    KB_NO_UNROLL
    for (int other = 0; other < Shape::ALONG - 1 && along == 0; other++) {
        KB_UNROLL
        for (int i = 0; i < Shape::BATCHES * Shape::UNITS; i++) {
            float *sum = sums[i / Shape::UNITS][i % Shape::UNITS];
            const float4 part = shared.partial[other][i][thread];
            sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
        }
    }
}

template <class Shape>
KB_FN void store_tile(const matmul_params &p, const row_tile &rows, int column,
                      const float (&sums)[Shape::BATCHES][Shape::UNITS][4]) {
    const int first = (int)rows.first + 2 * lane_in_quad();
    const int count = rows.count - 2 * lane_in_quad();
    KB_UNROLL
    for (int unit = 0; unit < Shape::UNITS; unit += 2, column += 4) {
        const output_run<Shape::reader::DTYPE> output(p, (int)rows.group, first, column);
        KB_UNROLL
        for (int i = 0; i < 2 * Shape::BATCHES; i++) {
            const int row = i / 2 * 8 + i % 2;
            if (row < count)
                output.store(row, run_of(sums[i / 2], unit, i % 2));
        }
    }
}

/* Each warp along K takes one stretch of the part's steps. */
template <class Shape>
KB_FN void multiply_part(const direct_params &p, typename Shape::shared &shared,
                         typename Shape::reader &reader, const row_tile &rows,
                         const tile_part &part, int along,
                         float (&sums)[Shape::BATCHES][Shape::UNITS][4]) {
    /* With a high tile or with packed scales, few warps must hide much latency. So a warp decodes
     * each quarter during the one before, across the end of a step too, and it fetches the last
     * step again rather than branch. Otherwise it is better to give the loads a whole step. */
    constexpr bool DECODES_AHEAD =
        Shape::HEIGHT >= 64 || Shape::reader::TRAITS == DIRECT_ROW_TRAITS;
    const int length = part.end_stage - part.first_stage;
    int step = part.first_stage * Shape::ALONG + along * length;
    const int end = min(step + length, p.steps);
    const auto stage_at = [&](int side) { return shared.x[along][side][0]; };
    x_copier<Shape> copier(p.product, rows, step);
    if (step < end)
        reader.template fetch<0>(step);
    /* The last part may still have been in the stages. */
    named_barrier<Shape::THREADS>(AMONG_ALL);
    if (step >= end)
        return;
    copier.start(stage_at(0), true);
    typename Shape::reader::quarter ahead;
    if constexpr (DECODES_AHEAD) {
        reader.template take<0>();
        ahead = reader.template decode<0>(0);
    }

    const int own_chunk =
        kept_in_register(quad_id() * ROW_CHUNKS + chunk_place(quad_id(), 4 * lane_in_quad()));
    const auto multiply_stage = [&](auto side) {
        if constexpr (!DECODES_AHEAD)
            reader.template take<side>();
        copier.finish(stage_at(side));
        named_barrier<Shape::ACROSS * WARP>(WITHIN_STRETCH + along);
        if (++step < end || DECODES_AHEAD) {
            reader.template fetch<1 - side>(min(step, end - 1), true);
            copier.start(stage_at(1 - side), step < end);
        }
        KB_UNROLL
        for (int word = 0; word < 4; word++) {
            const auto weights = DECODES_AHEAD ? ahead : reader.template decode<side>(word);
            if constexpr (DECODES_AHEAD) {
                if (word == 3)
                    reader.template take<1 - side>();
                ahead = word < 3 ? reader.template decode<side>(word + 1)
                                 : reader.template decode<1 - side>(0);
            }
            const uint4 *x = stage_at(side) + (own_chunk ^ word);
            KB_UNROLL
            for (int batch = 0; batch < Shape::BATCHES; batch++)
                weights.multiply(x[batch * 8 * ROW_CHUNKS], sums[batch]);
            if constexpr (DECODES_AHEAD)
                __syncwarp(); /* or else the assembler loads x so far ahead that it spills */
        }
    };
    KB_NO_UNROLL
    while (step < end) {
        multiply_stage(side<0>());
        if (step < end)
            multiply_stage(side<1>());
    }
}

template <class Shape> KB_FN void gemm(const direct_params &p) {
    using reader_type = typename Shape::reader;
    extern __shared__ __align__(128) uint8_t shared_bytes[];
    auto &shared = *(typename Shape::shared *)shared_bytes;
    const int warp = warp_id(), along = warp / Shape::ACROSS;
    const int stages = (p.steps + Shape::ALONG - 1) / Shape::ALONG;
    /* Blocks that run together share their weights. */
    const auto rows_of = [&](int index) {
        return find_row_tile(&p.product, index % p.row_tiles, Shape::HEIGHT);
    };
    const auto column_of = [&](int index) {
        return index / p.row_tiles * Shape::WIDTH + warp % Shape::ACROSS * Shape::UNITS * 16;
    };
    shared.table.template build<reader_type::DTYPE>(p.product.weight, Shape::THREADS);
    wait_for_inputs();
    named_barrier<Shape::THREADS>(AMONG_ALL);
    part_cursor cursor(p.cut);
    tile_part part;
    while (cursor.next(p.cut, p.tiles, stages, part)) {
        const row_tile rows = rows_of(part.index);
        if (rows.count == 0)
            continue;
        reader_type reader(p, shared.table);
        reader.seek((int)rows.group, column_of(part.index));
        float sums[Shape::BATCHES][Shape::UNITS][4] = {};
        multiply_part<Shape>(p, shared, reader, rows, part, along, sums);
        if constexpr (Shape::ALONG > 1)
            add_along<Shape>(shared, along, sums);
        /* The tile's place is worked out again, rather than kept in registers. */
        const int index = kept_in_register(part.index);
        const typename Shape::relay relay = {p.cut, warp_id()};
        if (along == 0 && relay.complete(part, stages, sums[0][0]))
            store_tile<Shape>(p.product, rows_of(index), column_of(index) + reader.own_column(),
                              sums);
        __syncwarp(); /* tells the assembler that the loop is not divergent */
    }
}

template <class Shape>
__global__ void __launch_bounds__(Shape::THREADS, 1)
    direct_gemm_product(const __grid_constant__ direct_params params) {
    static_assert(sizeof(typename Shape::shared) <= (Shape::reader::TURING ? 64 : 99) << 10);
    if constexpr (Shape::reader::TURING || HAS_AMPERE)
        gemm<Shape>(params);
}

template <int DTYPE, bool TURING, uint32_t TRAITS, int UNITS, int HEIGHT, int ACROSS, int ALONG>
constexpr direct_kernel entry(kernel_names names) {
    using shape = gemm_shape<reader_for<DTYPE, TURING, UNITS, TRAITS>, HEIGHT, ACROSS, ALONG>;
    return {(const void *)direct_gemm_product<shape>,
            names,
            DTYPE,
            TRAITS,
            TURING,
            HEIGHT,
            shape::WIDTH,
            ALONG,
            shape::THREADS,
            sizeof(typename shape::shared)};
}

} // namespace

/* The last arguments are the traits, the units of a warp, the height, and the warps across and
 * along. */
#define GEMM_KERNEL(name, ...) entry<__VA_ARGS__>(KERNEL_NAMES(name))
#define TURING_KERNEL(name, ...) GEMM_KERNEL(name, GPU_F16, true, __VA_ARGS__)
#define MMA_KERNELS(name, ...)                                                                     \
    GEMM_KERNEL(name, GPU_F16, false, __VA_ARGS__), GEMM_KERNEL(name, GPU_BF16, false, __VA_ARGS__)

#define ROW_KERNELS(suffix, traits)                                                                \
    TURING_KERNEL("turing_gemm32" suffix, traits, 2, 32, 8, 1),                                    \
        MMA_KERNELS("mma_gemm32" suffix, traits, 2, 32, 4, 2),                                     \
        MMA_KERNELS("mma_gemm64" suffix, traits, 2, 64, 4, 2)

extern "C" const direct_kernel direct_gemm_kernels[] = {
    TURING_KERNEL("turing_gemm16", FLAT_TRAITS, 2, 16, 4, 2),
    TURING_KERNEL("turing_gemm32", FLAT_TRAITS, 2, 32, 8, 1),
    MMA_KERNELS("mma_gemm16", FLAT_TRAITS, 2, 16, 4, 3),
    MMA_KERNELS("mma_gemm32", FLAT_TRAITS, 2, 32, 4, 3),
    MMA_KERNELS("mma_gemm48", FLAT_TRAITS, 2, 48, 4, 2),
    MMA_KERNELS("mma_gemm64", FLAT_TRAITS, 2, 64, 4, 2),
    MMA_KERNELS("mma_gemm96", FLAT_TRAITS, 2, 96, 8, 1),
    MMA_KERNELS("mma_gemm128", FLAT_TRAITS, 2, 128, 8, 1),
    ROW_KERNELS("_rows", DIRECT_ROW_TRAITS),
    ROW_KERNELS("_bytes", CUDA_BYTE_TRAITS),
    {},
};
