/* Hopper's TMA, clusters and register hand-over. For files that are built for sm_90a. */
#ifndef KBIT_CUDA_ISA_HOPPER_CUH
#define KBIT_CUDA_ISA_HOPPER_CUH

#include <cuda.h>

#include "backends/cuda/isa/ptx.cuh"

/* Makes barriers that this thread has initialized known to TMA and the cluster. */
KB_FN void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

KB_FN void barrier_expect(uint64_t *barrier, uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)),
                 "r"(bytes)
                 : "memory");
}

/* The same, and one arrival. */
KB_FN void barrier_arrive_expecting(uint64_t *barrier, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
                 "r"(bytes)
                 : "memory");
}

/* True in one lane of a whole warp. Under a test of the lane's number instead, the assembler wraps
 * each instruction to TMA in a loop over the lanes. */
KB_FN bool is_elected() {
    uint32_t elected;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
                 : "=r"(elected));
    return elected;
}

KB_FN void prefetch_map(const CUtensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

KB_FN void load_box(const CUtensorMap &map, int2 corner, uint32_t to, uint64_t *full) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
                 "l"(&map), "r"(corner.x), "r"(corner.y), "r"(shared_address(full))
                 : "memory");
}

/* For whole cache lines that nobody reads again: they are the first to leave the L2 cache. */
KB_FN void load_box_once(const CUtensorMap &map, int2 corner, uint32_t to, uint64_t *full) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
                 " cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], policy; }" ::"r"(to),
                 "l"(&map), "r"(corner.x), "r"(corner.y), "r"(shared_address(full))
                 : "memory");
}

KB_FN void load_box(const CUtensorMap &map, int3 corner, uint32_t to, uint64_t *full) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
                 "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(shared_address(full))
                 : "memory");
}

/* Safe even while an earlier kernel writes the box, since all writes pass through that cache. */
KB_FN void prefetch_box_to_l2(const CUtensorMap &map, int2 corner) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map),
                 "r"(corner.x), "r"(corner.y));
}

/* Likewise for the whole pieces of 16 bytes in a range. */
KB_FN void prefetch_range(const void *start, uint32_t bytes) {
    const uint32_t skip = -(uint32_t)(uintptr_t)start % 16;
    if (bytes >= skip + 16)
        prefetch_aligned((const char *)start + skip, (bytes - skip) & ~15U);
}

/* Each by four whole warps. */
template <int REGISTERS> KB_FN void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> KB_FN void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

/* The two halves of a barrier for all threads of a cluster. It orders nothing in memory, which
 * makes it cheap. */
KB_FN void cluster_arrive() {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

KB_FN void cluster_wait() {
    asm volatile("barrier.cluster.wait;" ::: "memory");
}

/* Stores into the shared memory of a block of the cluster, and counts the 16 bytes on its barrier.
 * Both places are named by where this block has them. */
KB_FN void send_to_block(int rank, const void *place, uint4 words, uint64_t *barrier) {
    asm volatile("{ .reg .u32 to, full; mapa.shared::cluster.u32 to, %0, %2;"
                 " mapa.shared::cluster.u32 full, %1, %2;"
                 " st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.u32"
                 " [to], {%3, %4, %5, %6}, [full]; }" ::"r"(shared_address(place)),
                 "r"(shared_address(barrier)), "r"(rank), "r"(words.x), "r"(words.y), "r"(words.z),
                 "r"(words.w)
                 : "memory");
}

#endif
