/* The instructions that the tuned kernels need, most of them from Ampere on. Shared memory is
 * addressed by its 32-bit offsets. */
#ifndef KBIT_CUDA_ISA_PTX_CUH
#define KBIT_CUDA_ISA_PTX_CUH

#include <type_traits>

#include "backends/gpu/kernels/access.h"

#define KB_MEMBER __device__ __forceinline__

constexpr int WARP = 32;

#if __CUDA_ARCH__ >= 800
constexpr bool HAS_AMPERE = true;
#else
constexpr bool HAS_AMPERE = false;
#endif

/* In the fragments of mma and wgmma, four lanes share a row. */
KB_FN int lane_id() {
    return threadIdx.x % WARP;
}

KB_FN int quad_id() {
    return lane_id() / 4;
}

KB_FN int lane_in_quad() {
    return threadIdx.x % 4;
}

/* The shuffle tells the compiler that the value is the same in all lanes. */
KB_FN int warp_id() {
    return __shfl_sync(0xffffffffU, threadIdx.x / WARP, 0);
}

/* The assembler would work a value out again in every round of a loop, but not across a shuffle. */
KB_FN uint32_t kept_in_register(uint32_t value) {
    return __shfl_sync(0xffffffffU, value, lane_id());
}

KB_FN uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Starts copying 16 bytes to shared memory, of which those past `valid` are zeros. */
KB_FN void copy_async(uint32_t to, const void *from, int valid = 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(valid)
                 : "memory");
}

/* This and load_if never become branches, which would keep the assembler from spreading the loads
 * among the multiplications. */
KB_FN void copy_async_if(bool wanted, uint32_t to, const void *from, int valid) {
    asm volatile("{ .reg .pred go; setp.ne.u32 go, %3, 0;"
                 " @go cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }" ::"r"(to),
                 "l"(from), "r"(valid), "r"((uint32_t)wanted)
                 : "memory");
}

KB_FN void load_if(bool wanted, const uint8_t *from, uint32_t &byte) {
    asm volatile("{ .reg .pred go; setp.ne.u32 go, %2, 0; @go ld.global.u8 %0, [%1]; }"
                 : "+r"(byte)
                 : "l"(from), "r"((uint32_t)wanted));
}

KB_FN void load_if(bool wanted, const float *from, float &value) {
    asm volatile("{ .reg .pred go; setp.ne.u32 go, %2, 0; @go ld.global.f32 %0, [%1]; }"
                 : "+f"(value)
                 : "l"(from), "r"((uint32_t)wanted));
}

/* For bytes that this multiprocessor will not read again. L2 may fetch the rest of their line. */
KB_FN uint4 load_once(const uint4 *from, bool whole_line) {
    uint4 v;
    if (whole_line)
        asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                     : "l"(from));
    else
        asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                     : "l"(from));
    return v;
}

/* Whoever acquires the word, in any block, also sees what was written before it was released. */
KB_FN void store_releasing(uint64_t *to, uint64_t word) {
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(word) : "memory");
}

KB_FN uint64_t load_acquiring(const uint64_t *from) {
    uint64_t word;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(from) : "memory");
    return word;
}

/* Safe even while an earlier kernel writes the line, since all writes pass through that cache. */
KB_FN void prefetch_line(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

KB_FN void prefetch_near(const void *address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

/* Like prefetch_line for a range of whole pieces of 16 bytes, from Hopper on. */
KB_FN void prefetch_aligned(const void *start, uint32_t bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
}

/* Where a byte of a box lies, if its rows have PITCH bytes: as TMA spreads the 16-byte
 * pieces of neighbouring rows over the banks. */
template <int PITCH> KB_FN uint32_t swizzled(uint32_t offset) {
    return offset ^ (offset >> 7 & (PITCH / 16 - 1)) << 4;
}

template <class Value> KB_FN Value load_shared(uint32_t address) {
    return *(const Value *)__cvta_shared_to_generic(address);
}

template <class Value> KB_FN void store_shared(uint32_t address, Value value) {
    *(Value *)__cvta_shared_to_generic(address) = value;
}

/* Four 8 x 16-byte matrices; lane 8 i + r names row r of matrix i. */
template <bool TRANSPOSED> KB_FN uint4 load_matrices(uint32_t row_address) {
    uint4 v;
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                     : "r"(row_address)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                     : "r"(row_address)
                     : "memory");
    return v;
}

KB_FN uint4 load_two_matrices(uint32_t row_address) {
    uint4 v = {};
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(v.x), "=r"(v.y)
                 : "r"(row_address)
                 : "memory");
    return v;
}

#define KB_MMA(shape_and_types, constraint)                                                        \
    asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "      \
        "{%0, %1, %2, %3};"                                                                        \
        : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])                   \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

/* d[16 x 8] += a[16 x 32 bytes] · b[8 x 32 bytes]ᵀ */
template <int DTYPE> KB_FN void mma(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
    if constexpr (DTYPE == GPU_F16)
        KB_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
    else
        KB_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}

/* The same in f16, as two of the shorter instruction that Turing has. */
KB_FN void mma_on_turing(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
    KB_UNROLL
    for (int half = 0; half < 2; half++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
            "{%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
}

template <int> KB_FN void mma(int32_t *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
    KB_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

template <int DTYPE>
using value_pair16 = std::conditional_t<DTYPE == GPU_F16, __half2, __nv_bfloat162>;

template <int DTYPE> KB_FN value_pair16<DTYPE> as_pair(uint32_t word) {
    return *(const value_pair16<DTYPE> *)&word;
}

template <class Pair> KB_FN uint32_t as_word(Pair pair) {
    return *(const uint32_t *)&pair;
}

template <int DTYPE> KB_FN uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    return as_word(__hmul2(as_pair<DTYPE>(a), as_pair<DTYPE>(b)));
}

template <int DTYPE> KB_FN uint32_t add_pairs(uint32_t a, uint32_t b) {
    return as_word(__hadd2(as_pair<DTYPE>(a), as_pair<DTYPE>(b)));
}

/* From Ampere on. */
KB_FN uint32_t multiply_add_bf16(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

/* One half of a pair, twice. The instruction that uses it picks the half at no cost. */
template <int DTYPE> KB_FN uint32_t doubled_half(uint32_t word, int which) {
    const auto both = as_pair<DTYPE>(word);
    if constexpr (DTYPE == GPU_F16)
        return as_word(which ? __high2half2(both) : __low2half2(both));
    else
        return as_word(which ? __high2bfloat162(both) : __low2bfloat162(both));
}

template <int DTYPE> KB_FN uint32_t multiply_by_half(uint32_t a, uint32_t b, int which) {
    return multiply_pairs<DTYPE>(a, doubled_half<DTYPE>(b, which));
}

template <int DTYPE> KB_FN uint32_t add_half(uint32_t a, uint32_t b, int which) {
    return add_pairs<DTYPE>(a, doubled_half<DTYPE>(b, which));
}

KB_FN void add_to(float4 &sum, float4 term) {
    sum = make_float4(sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w);
}

KB_FN uint32_t low_halves(uint32_t a, uint32_t b) {
    return __byte_perm(a, b, 0x5410);
}

KB_FN uint32_t high_halves(uint32_t a, uint32_t b) {
    return __byte_perm(a, b, 0x7632);
}

/* Barrier `name` of the block, for some of its warps. Those that only arrive do not wait. */
template <int THREADS> KB_FN void named_barrier(int name) {
    asm volatile("bar.sync %0, %1;" ::"r"(name), "n"(THREADS) : "memory");
}

KB_FN void named_barrier(int name, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

template <int THREADS> KB_FN void named_barrier_arrive(int name) {
    asm volatile("bar.arrive %0, %1;" ::"r"(name), "n"(THREADS) : "memory");
}

KB_FN void barrier_init(uint64_t *barrier, uint32_t arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
                 : "memory");
}

KB_FN void barrier_arrive(uint64_t *barrier) {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(
                     shared_address(barrier))
                 : "memory");
}

/* Without a branch, which costs a lone warp some thirty cycles. */
KB_FN void barrier_arrive_if(uint64_t *barrier, bool condition) {
    asm volatile("{ .reg .b64 state; .reg .pred go; setp.ne.u32 go, %1, 0;"
                 " @go mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(barrier)),
                 "r"((uint32_t)condition)
                 : "memory");
}

/* One arrival, for all that the warp has done: for barriers that are passed at every stage. */
KB_FN void barrier_arrive_warp(uint64_t *barrier) {
    __syncwarp();
    if (lane_id() == 0)
        barrier_arrive(barrier);
}

#if __CUDA_ARCH__ >= 900
#define KB_BARRIER_TEST "mbarrier.try_wait.parity.shared.b64"
#else
#define KB_BARRIER_TEST "mbarrier.test_wait.parity.shared.b64"
#endif

KB_FN void barrier_wait(uint64_t *barrier, uint32_t parity) {
    asm volatile("{ .reg .pred done; again: " KB_BARRIER_TEST " done, [%0], %1; @!done bra again; }"
                 :
                 : "r"(shared_address(barrier)), "r"(parity)
                 : "memory");
}

#endif
