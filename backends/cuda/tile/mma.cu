/* Tiles on any GPU from Ampere on: cp.async fills the stages and mma.sync multiplies. The shapes
 * fit the 99 KB of shared memory that the smallest of them allow. The forward product in 16 bits
 * is faster in direct/gemm.cu. */
#include "backends/cuda/tile/op_4bit.cuh"
#include "backends/cuda/tile/op_int8.cuh"

struct ampere {
    static constexpr int SCALE_WINDOWS = 2;
    static constexpr bool HAS_TMA = false;
    /* Of a warp at a stage's barriers. One would do, but racecheck follows only a lane's own. */
    static constexpr int ARRIVALS = WARP;
    template <int RESIDENT> static constexpr int SHARED_BYTES = 99 << 10;

    static KB_MEMBER void start(const tile_params &) {}
    template <int> static KB_MEMBER void become_producer() {}
    template <int> static KB_MEMBER void become_consumer() {}
    static KB_MEMBER void begin_copies(uint64_t *, uint32_t) {}
    static KB_MEMBER void prefetch_box(const tile_source &, int2) {}

    template <int ROWS, int BYTES>
    static KB_MEMBER void copy_box(const tile_source &source, int2 corner, uint8_t *to,
                                   uint64_t *) {
        constexpr int PIECES = BYTES / 16, AT_ONCE = WARP / PIECES;
        const int row = lane_id() / PIECES, column = lane_id() % PIECES * 16;
        const int bytes = min(max(source.row_bytes - corner.x - column, 0), 16);
        const int rows = source.rows - corner.y - row;
        const uint8_t *from = source.base + (corner.y + row) * source.pitch + corner.x + column;
        const int64_t stride = AT_ONCE * source.pitch;
        /* The swizzle repeats every second copy. */
        uint32_t places[2];
        KB_UNROLL
        for (int i = 0; i < 2; i++)
            places[i] = shared_address(to) + swizzled<BYTES>((i * WARP + lane_id()) * 16);
        KB_UNROLL
        for (int i = 0; i < ROWS / AT_ONCE; i++, from += stride)
            copy_async(places[i % 2] + i / 2 * 2 * WARP * 16, from, i * AT_ONCE < rows ? bytes : 0);
    }

    static KB_MEMBER void end_copies(uint64_t *full) {
        asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(full))
                     : "memory");
    }

    static KB_MEMBER void free_operand(uint32_t (&)[16]) {}
    template <class Terms, class Sums> static KB_MEMBER void fix_operands(Terms &, Sums &) {}

    template <int DTYPE, class Sum, int SUMS>
    static KB_MEMBER void multiply(Sum (&sums)[SUMS], const uint32_t (&a)[16], const uint8_t *x) {
        KB_UNROLL
        for (int half = 0; half < 2; half++) {
            const uint32_t first =
                shared_address(x) + swizzled<TILE_ROW_BYTES>(lane_id() % 8 * TILE_ROW_BYTES +
                                                             half * 64 + lane_id() / 8 * 16);
            KB_UNROLL
            for (int octet = 0; octet < SUMS / 4; octet++) {
                const uint4 b = load_matrices<false>(first + octet * 8 * TILE_ROW_BYTES);
                mma<DTYPE>(sums + 4 * octet, a + 8 * half, b.x, b.y);
                mma<DTYPE>(sums + 4 * octet, a + 8 * half + 4, b.z, b.w);
            }
        }
    }

    template <int SUMS>
    static KB_MEMBER void multiply_int8(int32_t (&sums)[SUMS], const uint8_t *w, int warp,
                                        const uint8_t *x) {
        uint32_t a[16];
        KB_UNROLL
        for (int i = 0; i < 4; i++) {
            const int at =
                (warp * 16 + lane_id() % 16) * TILE_ROW_BYTES + i * 32 + lane_id() / 16 * 16;
            const uint4 words =
                load_matrices<false>(shared_address(w) + swizzled<TILE_ROW_BYTES>(at));
            KB_UNROLL
            for (int j = 0; j < 4; j++)
                a[4 * i + j] = chunk_word(words, j);
        }
        multiply<0>(sums, a, x);
    }

    template <class Sums> static KB_MEMBER void finish_multiplying(Sums &) {}

    /* Without clusters K is never split. */
    static KB_MEMBER void join_split() {}
    template <class Sums, class Stages>
    static KB_MEMBER uint32_t add_splits(int, Sums &, Stages &, uint64_t *) {
        return ~0U;
    }
};

extern "C" const tile_kernel mma_tile_kernels[] = {
    TILE_BACKWARD_KERNELS("mma_tile32", tile_shape<ampere, 32, 1, 6, 1>),
    TILE_BACKWARD_KERNELS("mma_tile64", tile_shape<ampere, 64, 1, 4, 1>),
    TILE_F32_KERNELS("mma_tile32_f32", tile_shape<ampere, 32, 1, 3, 1>),
    TILE_KERNEL("mma_tile64", tile_int8<tile_shape<ampere, 64, 1, 3, 1>>),
    {},
};
