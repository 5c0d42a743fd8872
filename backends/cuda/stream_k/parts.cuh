/* Stream-K: work for every multiprocessor, however few tiles the last wave has.
 *
 * Blocks first take whole tiles in turn. The stages of the other tiles are laid end to end, and
 * each block takes an equal share of them, from its end backward. The block that has a tile's last
 * stage adds the sums of those before it, in a fixed order, and stores the tile. So a block hands
 * its sums over before it waits for any, and waits only for blocks that started before it. */
#ifndef KBIT_CUDA_STREAM_K_PARTS_CUH
#define KBIT_CUDA_STREAM_K_PARTS_CUH

#include "backends/cuda/isa/ptx.cuh"

#include "backends/cuda/stream_k/params.h"

struct tile_part {
    int index, first_stage, end_stage;
};

KB_FN uint32_t share_start(const stream_k_params &p, uint32_t block) {
    return block * p.shared_stages / gridDim.x;
}

struct part_cursor {
    uint32_t whole = blockIdx.x; /* the next whole tile */
    uint32_t end;                /* of what is left of the share */

    KB_MEMBER explicit part_cursor(const stream_k_params &p)
        : end(share_start(p, blockIdx.x + 1)) {}

    /* False when the block has no more. */
    KB_MEMBER bool next(const stream_k_params &p, int tiles, int stages, tile_part &part) {
        part = {(int)whole, 0, stages};
        if (whole < p.whole_tiles) {
            whole += gridDim.x;
            return part.index < tiles;
        }
        const uint32_t start = share_start(p, blockIdx.x);
        if (end <= start)
            return false;
        const uint32_t index = (end - 1) / stages, first = index * stages;
        part = {(int)(p.whole_tiles + index), (int)(max(start, first) - first), (int)(end - first)};
        end = first;
        return part.index < tiles;
    }
};

/* One warp's sums, on their way between blocks through the L2 cache. A thread has REGISTERS for its
 * own sums and for those that it loads. */
template <int WARPS, int SUMS, int REGISTERS> struct sum_relay {
    static_assert(WARPS <= STREAM_K_MOST_WARPS);
    static constexpr int AT_ONCE = REGISTERS >= 4 * SUMS ? 3 : REGISTERS >= 3 * SUMS ? 2 : 1;
    const stream_k_params &p;
    int warp;

    /* True if `sums` are now those of the whole tile, and false if they were handed over. */
    KB_MEMBER bool complete(const tile_part &part, int stages, float *sums) const {
        if (part.end_stage < stages) {
            hand_over(sums);
            return false;
        }
        if (part.first_stage > 0) {
            const uint32_t first = (part.index - p.whole_tiles) * stages;
            collect(((first + 1) * gridDim.x - 1) / p.shared_stages, sums);
        }
        return true;
    }

  private:
    KB_MEMBER float4 *sums_of(uint32_t block) const {
        return (float4 *)p.sums + (block * WARPS + warp) * (SUMS / 4 * WARP) + lane_id();
    }

    KB_MEMBER uint64_t *mark_of(uint32_t block) const {
        return p.marks + block * WARPS + warp;
    }

    /* The workspace is not cleared, which would take a launch. Instead a mark is a 64-bit hash of
     * its own address, and its reader wipes it. */
    static KB_MEMBER uint64_t hash_of(const uint64_t *mark) {
        return (uint64_t)mark ^ 0xd3a97c41f68b25e7U;
    }

    KB_MEMBER void hand_over(const float *sums) const {
        float4 *to = sums_of(blockIdx.x);
        KB_UNROLL
        for (int i = 0; i < SUMS; i += 4)
            __stcg(to + i / 4 * WARP, make_float4(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]));
        __syncwarp();
        if (lane_id() == 0)
            store_releasing(mark_of(blockIdx.x), hash_of(mark_of(blockIdx.x)));
    }

    KB_MEMBER void collect(uint32_t block, float *sums) const {
        uint64_t *mark = mark_of(min(block + lane_id(), blockIdx.x - 1));
        while (__any_sync(0xffffffffU, load_acquiring(mark) != hash_of(mark))) {
        }
        *mark = 0;
        __syncwarp();
        KB_NO_UNROLL
        for (; block < blockIdx.x; block += AT_ONCE) {
            const float4 *from = sums_of(block);
            KB_UNROLL
            for (int i = 0; i < AT_ONCE * SUMS; i += 4) {
                const int other = i / SUMS, at = i % SUMS;
                const bool exists = other == 0 || block + other < blockIdx.x;
                const float4 term =
                    exists ? __ldcg(from + (other * WARPS * SUMS + at) / 4 * WARP) : float4{};
                sums[at] += term.x, sums[at + 1] += term.y, sums[at + 2] += term.z,
                    sums[at + 3] += term.w;
            }
        }
    }
};

#endif
