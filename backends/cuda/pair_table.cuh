/* Decodes a stored byte into its two 16-bit code values, which is one operand register of a matrix
 * instruction, in two instructions: a dot product picks the byte and makes the address, and a load
 * fetches the pair. Each lane has its own copy of the table, so no two meet in a bank. */
#ifndef KBIT_CUDA_PAIR_TABLE_CUH
#define KBIT_CUDA_PAIR_TABLE_CUH

#include "backends/cuda/ptx.cuh"

struct pair_table {
    static constexpr uint32_t ENTRY_BYTES = 4 * WARP;
    uint4 copies[256 * ENTRY_BYTES / sizeof(uint4)];

    /* By the whole block. The caller adds the barrier. */
    KB_MEMBER void build(int dtype, const float *values) {
        constexpr int PER_ENTRY = ENTRY_BYTES / sizeof(uint4);
        const float value = values[threadIdx.x % 16];
        for (int i = threadIdx.x; i < 256 * PER_ENTRY; i += blockDim.x) {
            const int byte = i / PER_ENTRY;
            const uint32_t pair = narrow_pair(dtype, __shfl_sync(0xffffffffU, value, byte >> 4),
                                              __shfl_sync(0xffffffffU, value, byte & 15));
            copies[i] = make_uint4(pair, pair, pair, pair);
        }
    }
};

/* One lane's view of the table. Make it after the barrier. */
struct pair_lookup {
    uint32_t base;

    KB_MEMBER explicit pair_lookup(const pair_table &table)
        : base(shared_address(&table) + 4 * lane_id()) {
        /* The loads are free to move, but not above this. */
        asm volatile("" : "+r"(base)::"memory");
    }

    static KB_MEMBER uint32_t selector(int byte) {
        return pair_table::ENTRY_BYTES << (8 * byte);
    }

    KB_MEMBER uint32_t operator()(uint32_t word, uint32_t byte_selector) const {
        uint32_t pair;
        asm("ld.shared.u32 %0, [%1];" : "=r"(pair) : "r"(__dp4a(word, byte_selector, base)));
        return pair;
    }
};

#endif
