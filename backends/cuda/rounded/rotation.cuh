/* The rotation of 64 values on the tensor cores, as a product by a matrix of constants.
 *
 * A quad holds two vectors, and each of its lanes 16 neighbouring values of both. Bits 5 and 4 of a
 * value's index are then the lane, and the others lie in its registers. The instructions sum over
 * all but bit 3, which leaves two halves whose sum and difference are the results. That halves the
 * instructions, and the larger of the two magnitudes is just the sum of the halves' own. */
#ifndef KBIT_CUDA_ROUNDED_ROTATION_CUH
#define KBIT_CUDA_ROUNDED_ROTATION_CUH

#include "backends/cuda/isa/ptx.cuh"

/* A lane's values, as operand A of four instructions. */
struct vector_pair {
    uint32_t operands[4][4];

    /* Values 2 i and 2 i + 1 of one vector. */
    KB_MEMBER uint32_t &pair(int vector, int i) {
        return operands[i / 2][i % 2 * 2 + vector];
    }
};

template <int DTYPE> class rotation {
    static constexpr uint32_t SIGNS = 0x80008000U;
    static constexpr uint32_t ENTRIES = DTYPE == GPU_F16 ? 0x30003000U : 0x3e003e00U; /* 1/8 */
    /* Byte 1 of a value plus this is its code. The byte below takes the error of a first sum. */
    static constexpr float CODE_BIAS = 0x1.8p15F + 0.5F;

    /* Operand B, by whether it is negated and by bit 1 of the results' index. */
    uint2 entries[2][2];

    /* `tile` is bits 2 and 1 of the results' index. Each half has two of them for each vector. */
    KB_MEMBER void multiply(const vector_pair &in, int tile, bool negated,
                            float (&halves)[2][4]) const {
        KB_UNROLL
        for (int i = 0; i < 8; i++)
            halves[i / 4][i % 4] = 0.0F;
        KB_UNROLL
        for (int j = 0; j < 4; j++) {
            const bool flips = negated ^ (j & (tile >> 1 ^ j >> 1) & 1);
            const uint2 b = entries[flips][tile & 1];
            mma<DTYPE>(halves[j / 2], in.operands[j], b.x, b.y);
        }
    }

    /* Tiles that differ in their high bit share a product, so they follow each other. */
    static KB_MEMBER int tile_in(int turn) {
        return turn % 2 * 2 + turn / 2;
    }

  public:
    KB_MEMBER rotation() {
        const uint32_t sign = __popc(lane_in_quad() & quad_id() >> 1) + (lane_in_quad() == 3);
        KB_UNROLL
        for (int i = 0; i < 4; i++) {
            const uint32_t first =
                ENTRIES ^ (sign & 1) << 15 ^ (sign + quad_id()) << 31 ^ (i / 2 ? SIGNS : 0);
            /* The shuffles change nothing, but the assembler cannot see that words repeat, and
             * so it keeps each pair in registers of its own. */
            const auto kept = [&](uint32_t word) {
                return __shfl_sync(0xffffffffU, word, threadIdx.x + WARP * i);
            };
            entries[i / 2][i % 2] =
                make_uint2(kept(first), kept(first ^ F32_SIGN ^ (i % 2 ? SIGNS : 0)));
        }
    }

    /* Raises each to the bits of its vector's largest magnitude in this lane. The negation keeps
     * the compiler from holding these products for `round`, in twice the registers. */
    KB_MEMBER void measure(const vector_pair &in, uint32_t &first, uint32_t &second) const {
        KB_UNROLL
        for (int turn = 0; turn < 4; turn++) {
            const int tile = tile_in(turn);
            float halves[2][4];
            multiply(in, tile, true, halves);
            const auto size = [&](int i) {
                return f32_bits(fabsf(halves[0][i]) + fabsf(halves[1][i]));
            };
            first = max(first, max(size(0), size(1)));
            second = max(second, max(size(2), size(3)));
        }
    }

    /* This lane's 16 codes of each vector. */
    KB_MEMBER void round(const vector_pair &in, float2 factors, uint4 (&codes)[2]) const {
        uint32_t words[2][4];
        KB_UNROLL
        for (int turn = 0; turn < 4; turn++) {
            const int tile = tile_in(turn);
            float halves[2][4];
            multiply(in, tile, false, halves);
            KB_UNROLL
            for (int i = 0; i < 4; i++) {
                const int vector = i / 2, subtracts = i % 2;
                const float factor = vector ? factors.y : factors.x;
                const auto biased = [&](int at) {
                    return f32_bits(f32_fma(halves[1][at], subtracts ? -factor : factor,
                                            f32_fma(halves[0][at], factor, CODE_BIAS)));
                };
                const uint32_t two = __byte_perm(biased(2 * vector), biased(2 * vector + 1), 0x51);
                uint32_t &word = words[vector][2 * subtracts + tile / 2];
                word = tile % 2 ? low_halves(word, two) : two;
            }
        }
        KB_UNROLL
        for (int i = 0; i < 2; i++)
            codes[i] = make_uint4(words[i][0], words[i][1], words[i][2], words[i][3]);
    }
};

#endif
