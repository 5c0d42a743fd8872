/* Tiles on Hopper: the copy engine fills the stages, wgmma multiplies, and the blocks of a cluster
 * can split the depth. This file is built for sm_90a alone. */
#include "backends/cuda/tile_4bit.cuh"
#include "backends/cuda/tile_int8.cuh"
#include "backends/cuda/wgmma.cuh"

namespace {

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

/* Orders nothing in memory, which makes it cheaper. */
KB_FN void cluster_meeting() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

KB_FN void cluster_barrier() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

struct hopper {
    static constexpr int SCALE_WINDOWS = 3;
    template <int RESIDENT> static constexpr int SHARED_BYTES = (228 / RESIDENT - 1) << 10;
    static constexpr int DEPTH_STEP = 32 / 16; /* of one wgmma, in a descriptor's units */

    /* Rows of 128 bytes, swizzled, in groups of eight. */
    static KB_MEMBER uint64_t describe(const uint8_t *matrix) {
        constexpr uint64_t SWIZZLE_128 = 1ULL << 62;
        constexpr uint64_t GROUP_STRIDE = (uint64_t)(8 * TILE_ROW_BYTES / 16) << 32;
        return SWIZZLE_128 | GROUP_STRIDE | (shared_address(matrix) & 0x3ffff) / 16;
    }

    static KB_MEMBER void start(const tile_params &p) {
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        asm volatile("prefetch.tensormap [%0];" ::"l"(threadIdx.x % 2 ? &p.x.map : &p.w.map));
    }

    /* The producers hand their registers to the consumers. */
    template <int RESIDENT> static KB_MEMBER void become_producer() {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(RESIDENT == 1 ? 56 : 48));
    }

    template <int RESIDENT> static KB_MEMBER void become_consumer() {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(RESIDENT == 1 ? 224 : 96));
    }

    static KB_MEMBER void begin_copies(uint64_t *full, uint32_t bytes) {
        if (lane_id() == 0)
            asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(full)),
                         "r"(bytes)
                         : "memory");
    }

    template <int ROWS, int BYTES>
    static KB_MEMBER void copy_box(const tile_source &source, int2 corner, uint8_t *to,
                                   uint64_t *full) {
        if (lane_id() == 0)
            asm volatile(
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
                "l"(&source.map), "r"(corner.x), "r"(corner.y), "r"(shared_address(full))
                : "memory");
    }

    static KB_MEMBER void prefetch_box(const tile_source &source, int2 corner) {
        if (lane_id() == 0)
            asm volatile(
                "cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&source.map),
                "r"(corner.x), "r"(corner.y));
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

    template <int DTYPE, int SUMS>
    static KB_MEMBER void multiply(float (&sums)[SUMS], uint32_t (&a)[16], const uint8_t *x) {
        pin_all(a);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        KB_UNROLL
        for (int i = 0; i < 4; i++)
            wgmma<DTYPE>(sums, a + 4 * i, describe(x) + i * DEPTH_STEP);
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    template <int SUMS>
    static KB_MEMBER void multiply_int8(int32_t (&sums)[SUMS], const uint8_t *w, int warp,
                                        const uint8_t *x) {
        const uint64_t rows = describe(w + warp / 4 * 64 * TILE_ROW_BYTES);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        KB_UNROLL
        for (int i = 0; i < 4; i++)
            wgmma(sums, rows + i * DEPTH_STEP, describe(x) + i * DEPTH_STEP);
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        wait_for_products<1>();
    }

    template <class Sum, int SUMS> static KB_MEMBER void finish_multiplying(Sum (&sums)[SUMS]) {
        wait_for_products<0>();
        pin_all(sums);
    }

    /* The producers' part in add_splits. */
    static KB_MEMBER void join_split() {
        cluster_meeting();
        cluster_barrier();
    }

    /* Each block of the cluster owns some octets of rows. The others send it their sums, into its
     * stages, which are idle since a split block has one tile. It adds them in the order of rank.
     */
    template <class Sum, int SUMS, class Stages>
    static KB_MEMBER uint32_t add_splits(int splits, Sum (&sums)[SUMS], Stages &stages) {
        struct alignas(16) quad {
            Sum values[4];
        };
        constexpr int OCTETS = SUMS / 4;
        static_assert(sizeof stages >= (OCTETS + TILE_MOST_SPLITS - 1) * CONSUMERS * sizeof(quad));
        const int rank = blockIdx.x % splits;
        const int share = (OCTETS + splits - 1) / splits;
        quad *inbox = (quad *)&stages + threadIdx.x;
        cluster_meeting();
        int owner = 0, within = 0;
        KB_UNROLL
        for (int octet = 0; octet < OCTETS; octet++) {
            uint32_t to;
            asm("mapa.shared::cluster.u32 %0, %1, %2;"
                : "=r"(to)
                : "r"(shared_address(inbox + (rank * share + within) * CONSUMERS)), "r"(owner));
            const uint32_t *words = (const uint32_t *)&sums[4 * octet];
            asm volatile("st.shared::cluster.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to),
                         "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                         : "memory");
            if (++within == share) {
                within = 0;
                owner++;
            }
        }
        cluster_barrier();
        const uint32_t owned = (uint32_t)(((1ULL << share) - 1) << (rank * share));
        KB_UNROLL
        for (int i = 0; i < SUMS; i++)
            sums[i] = 0;
        for (int from = 0; from < splits; from++) {
            KB_UNROLL
            for (int octet = 0; octet < OCTETS; octet++) {
                if (owned >> octet & 1) {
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

} // namespace

extern "C" const tile_kernel wgmma_tile_kernels[] = {
    TILE_4BIT_KERNELS("wgmma_tile16", tile_shape<hopper, 16, 2, 5, 2>),
    TILE_4BIT_KERNELS("wgmma_tile32", tile_shape<hopper, 32, 2, 4, 2>),
    TILE_4BIT_KERNELS("wgmma_tile64", tile_shape<hopper, 64, 1, 5, 2>),
    TILE_4BIT_KERNELS("wgmma_tile128", tile_shape<hopper, 128, 1, 8, 1>),
    TILE_4BIT_KERNELS("wgmma_tile192", tile_shape<hopper, 192, 1, 6, 1>),
    TILE_4BIT_KERNELS("wgmma_tile256", tile_shape<hopper, 256, 1, 5, 1>),
    TILE_F32_KERNELS("wgmma_tile32_f32", tile_shape<hopper, 32, 1, 8, 1>),
    TILE_F32_KERNELS("wgmma_tile128_f32", tile_shape<hopper, 128, 1, 3, 1>),
    TILE_KERNEL("wgmma_tile16", tile_int8<tile_shape<hopper, 16, 1, 5, 2>>),
    TILE_KERNEL("wgmma_tile64", tile_int8<tile_shape<hopper, 64, 1, 4, 2>>),
    TILE_KERNEL("wgmma_tile128", tile_int8<tile_shape<hopper, 128, 1, 6, 1>>),
    TILE_KERNEL("wgmma_tile256", tile_int8<tile_shape<hopper, 256, 1, 4, 1>>),
    {},
};
