/* The engine of tiles on Hopper; pipeline.cuh has the layout. TMA fills the stages at the cost of
 * one instruction a box, wgmma reads x straight from them while the next weights are decoded, and
 * the blocks of a cluster can split K. For files that are built for sm_90a. */
#ifndef KBIT_CUDA_TILE_HOPPER_CUH
#define KBIT_CUDA_TILE_HOPPER_CUH

#include "backends/cuda/isa/hopper.cuh"
#include "backends/cuda/isa/wgmma.cuh"
#include "backends/cuda/tile/pipeline.cuh"

/* Keeps the compiler from moving work on these registers across the instruction before or after. */
KB_FN void pin(float &value) {
    asm volatile("" : "+f"(value)::"memory");
}

template <class Word> KB_FN void pin(Word &value) {
    asm volatile("" : "+r"(value)::"memory");
}

template <class Value, int COUNT> KB_FN void pin_all(Value (&values)[COUNT]) {
    KB_UNROLL
    for (int i = 0; i < COUNT; i++)
        pin(values[i]);
}

struct hopper {
    static constexpr int SCALE_WINDOWS = 3;
    static constexpr bool HAS_TMA = true;
    static constexpr int ARRIVALS = 1; /* of a warp at a stage's barriers */
    template <int RESIDENT> static constexpr int SHARED_BYTES = (228 / RESIDENT - 1) << 10;
    static constexpr int K_STEP = 32 / 16; /* of one wgmma, in a descriptor's units */

    /* Rows of 128 bytes, swizzled, in groups of eight. */
    static KB_MEMBER uint64_t describe(const uint8_t *matrix) {
        constexpr uint64_t SWIZZLE_128 = 1ULL << 62;
        constexpr uint64_t GROUP_STRIDE = (uint64_t)(8 * TILE_ROW_BYTES / 16) << 32;
        return SWIZZLE_128 | GROUP_STRIDE | (shared_address(matrix) & 0x3ffff) / 16;
    }

    static KB_MEMBER void start(const tile_params &p) {
        publish_barriers();
        if (lane_id() < 2)
            prefetch_map(lane_id() ? p.x.map : p.w.map);
    }

    template <int RESIDENT> static KB_MEMBER void become_producer() {
        give_up_registers<RESIDENT == 1 ? 56 : 48>();
    }

    template <int RESIDENT> static KB_MEMBER void become_consumer() {
        take_registers<RESIDENT == 1 ? 224 : 96>();
    }

    static KB_MEMBER void begin_copies(uint64_t *full, uint32_t bytes) {
        if (is_elected())
            barrier_expect(full, bytes);
    }

    static KB_MEMBER void copy_mapped(const CUtensorMap &map, int2 corner, uint8_t *to,
                                      uint64_t *full) {
        if (is_elected())
            load_box(map, corner, shared_address(to), full);
    }

    template <int ROWS, int BYTES>
    static KB_MEMBER void copy_box(const tile_source &source, int2 corner, uint8_t *to,
                                   uint64_t *full) {
        copy_mapped(source.map, corner, to, full);
    }

    static KB_MEMBER void prefetch_box(const tile_source &source, int2 corner) {
        if (is_elected())
            prefetch_box_to_l2(source.map, corner);
    }

    static KB_MEMBER void end_copies(uint64_t *) {}

    template <int PENDING> static KB_MEMBER void wait_for_products() {
        asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    }

    /* wgmma reads operand A while it runs, so the next one is written only after this. */
    static KB_MEMBER void free_operand(uint32_t (&next)[16]) {
        pin_all(next);
        wait_for_products<0>();
        pin_all(next);
    }

    /* Finishes writing these before the first of several multiplications starts. */
    template <int TERMS, int SUMS>
    static KB_MEMBER void fix_operands(uint32_t (&a)[TERMS][16], float (&sums)[SUMS]) {
        KB_UNROLL
        for (int term = 0; term < TERMS; term++)
            pin_all(a[term]);
        pin_all(sums);
    }

    template <int DTYPE, int SUMS, int WORDS>
    static KB_MEMBER void multiply(float (&sums)[SUMS], uint32_t (&a)[WORDS], const uint8_t *x) {
        pin_all(a);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        KB_UNROLL
        for (int i = 0; i < WORDS / 4; i++)
            wgmma<DTYPE>(sums, a + 4 * i, describe(x) + i * K_STEP);
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    template <int SUMS>
    static KB_MEMBER void multiply_int8(int32_t (&sums)[SUMS], const uint8_t *w, int warp,
                                        const uint8_t *x) {
        const uint64_t rows = describe(w + warp / 4 * 64 * TILE_ROW_BYTES);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        KB_UNROLL
        for (int i = 0; i < 4; i++)
            wgmma(sums, rows + i * K_STEP, describe(x) + i * K_STEP);
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        wait_for_products<1>();
    }

    template <class Sum, int SUMS> static KB_MEMBER void finish_multiplying(Sum (&sums)[SUMS]) {
        wait_for_products<0>();
        pin_all(sums);
    }

    /* Once the whole cluster has come here, all its stages are idle. */
    static KB_MEMBER void join_split() {
        cluster_arrive();
        cluster_wait();
    }

    /* Each block of the cluster owns some octets of rows. The others send it their sums, into its
     * stages, which are idle since a split block has one tile. It adds them to its own in the order
     * of rank. */
    template <class Sum, int SUMS, class Stages>
    static KB_MEMBER uint32_t add_splits(int splits, Sum (&sums)[SUMS], Stages &stages,
                                         uint64_t *received) {
        struct alignas(16) quad {
            Sum values[4];
        };
        constexpr int OCTETS = SUMS / 4;
        static_assert(sizeof stages >= (OCTETS + TILE_MOST_SPLITS - 1) * CONSUMERS * sizeof(quad));
        const int rank = blockIdx.x % splits;
        const int share = (OCTETS + splits - 1) / splits;
        const int own_count = min(max(OCTETS - rank * share, 0), share);
        quad *inbox = (quad *)&stages + threadIdx.x;
        if (threadIdx.x == 0)
            barrier_arrive_expecting(received, own_count * (splits - 1) * CONSUMERS * sizeof(quad));
        join_split();
        int owner = 0, within = 0;
        KB_UNROLL
        for (int octet = 0; octet < OCTETS; octet++) {
            const uint32_t *words = (const uint32_t *)&sums[4 * octet];
            if (owner != rank)
                send_to_block(owner, inbox + (rank * share + within) * CONSUMERS,
                              make_uint4(words[0], words[1], words[2], words[3]), received);
            if (++within == share) {
                within = 0;
                owner++;
            }
        }
        barrier_wait(received, 0);
        const uint32_t owned = (uint32_t)(((1ULL << share) - 1) << (rank * share));
        for (int from = 0; from < splits; from++) {
            KB_UNROLL
            for (int octet = 0; octet < OCTETS; octet++) {
                if (from != rank && (owned >> octet & 1)) {
                    const quad part = inbox[((from - rank) * share + octet) * CONSUMERS];
                    KB_UNROLL
                    for (int i = 0; i < 4; i++)
                        sums[4 * octet + i] += part.values[i];
                }
            }
        }
        return owned;
    }
};

#endif
