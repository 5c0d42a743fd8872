/* Decodes a stored byte into its two code values in two instructions: a dot product picks the byte
 * and makes the address, and a load fetches the pair. In 16 bits that is one operand register of a
 * matrix instruction. Lanes that load together have their own copies, so no two meet in a bank. */
#ifndef KBIT_CUDA_WEIGHTS_PAIR_TABLE_CUH
#define KBIT_CUDA_WEIGHTS_PAIR_TABLE_CUH

#include "backends/cuda/isa/ptx.cuh"
#include "backends/gpu/kernels/weight4.h"

#include "backends/cuda/weights/traits.h"

struct pair_table {
    static constexpr uint32_t ENTRY_BYTES = 4 * WARP;
    uint4 copies[256 * ENTRY_BYTES / sizeof(uint4)];
    float nested_values[CODE_TABLE_SIZE];

    /* By the block's first threads, at least 256. The caller adds the barrier. */
    template <int DTYPE> KB_MEMBER void build(const weight_params &weight, int threads) {
        constexpr int PER_ENTRY = ENTRY_BYTES / sizeof(uint4);
        const bool copies_nested = weight.scale_codes && threadIdx.x < CODE_TABLE_SIZE;
        const float nested_value = copies_nested ? weight.nested_values[threadIdx.x] : 0.0F;
        /* Both halves of a warp hold the values, so a shuffle ignores all but an index's nibble. */
        const float value = weight.values[threadIdx.x % CODES4];
        /* The order of the nibbles ends here. */
        const int first_shift = weight.traits & TRAIT_LOW_NIBBLE_FIRST ? 0 : 4;
        for (int i = threadIdx.x; i < 256 * PER_ENTRY; i += threads) {
            const float first = __shfl_sync(0xffffffffU, value, i / PER_ENTRY >> first_shift);
            const float second =
                __shfl_sync(0xffffffffU, value, i / PER_ENTRY >> (4 - first_shift));
            const uint32_t even =
                DTYPE == GPU_F32 ? f32_bits(first) : narrow_pair(DTYPE, first, second);
            const uint32_t odd = DTYPE == GPU_F32 ? f32_bits(second) : even;
            copies[i] = make_uint4(even, odd, even, odd);
        }
        if (copies_nested)
            nested_values[threadIdx.x] = nested_value;
    }
};

/* 8-bit codes need none. */
struct no_table {
    static constexpr const float *nested_values = nullptr;
    template <int> KB_MEMBER void build(const weight_params &, int) {}
};

template <uint32_t TRAITS>
using table_for = std::conditional_t<!!(TRAITS & TRAITS_OF_BYTE_CODES), no_table, pair_table>;

/* One lane's view of the table. Make it after the barrier. */
template <int DTYPE> struct pair_lookup {
    uint32_t base;

    KB_MEMBER explicit pair_lookup(const pair_table &table)
        : base(shared_address(&table) + 2 * dtype_bytes(DTYPE) * lane_id() % table.ENTRY_BYTES) {
        /* The loads are free to move, but not above this. */
        asm volatile("" : "+r"(base)::"memory");
    }

    /* A float2 for f32, and a packed pair otherwise. */
    KB_MEMBER auto operator()(uint32_t word, uint32_t selector) const {
        const uint32_t address = __dp4a(word, selector, base);
        if constexpr (DTYPE == GPU_F32) {
            float2 pair;
            asm("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(address));
            return pair;
        } else {
            uint32_t pair;
            asm("ld.shared.u32 %0, [%1];" : "=r"(pair) : "r"(address));
            return pair;
        }
    }
};

KB_FN uint32_t byte_selector(int byte) {
    return pair_table::ENTRY_BYTES << (8 * byte);
}

#endif
