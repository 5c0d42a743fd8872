/* Decodes two 8-bit codes into one operand register, with no table. The bits of a code are moved to
 * where a 16-bit float has its own, and one multiply-add corrects the result exactly. FP8 and INT8
 * differ only in constants, so one kernel serves both. */
#ifndef KBIT_CUDA_WEIGHTS_BYTE_CODES_CUH
#define KBIT_CUDA_WEIGHTS_BYTE_CODES_CUH

#include "backends/cuda/isa/ptx.cuh"

/* The values come out smaller by this, and the scales make up for it. In f16 that keeps the small
 * scales of 8-bit codes normal. */
template <int DTYPE> KB_FN float byte_code_divisor(const weight_params &weight) {
    return DTYPE != GPU_F16 ? 1.0F : weight.traits & TRAIT_FP8_CODES ? 256.0F : 128.0F;
}

/* Picks two of eight bytes, each extended by its sign. */
KB_FN constexpr uint32_t byte_pair_selector(int first, int second) {
    return 0x8080U + 0x11U * first + 0x1100U * second;
}

template <int DTYPE> struct byte_decoder {
    uint32_t place, mask, exponent, factor, top_bit, addend;

    KB_MEMBER explicit byte_decoder(const weight_params &weight) {
        const bool is_fp8 = weight.traits & TRAIT_FP8_CODES;
        const auto both = [&](uint32_t fp8, uint32_t int8) {
            return (is_fp8 ? fp8 : int8) * 0x10001U;
        };
        if constexpr (DTYPE == GPU_F16) {
            /* INT8: (8 + code / 128) - 9. */
            place = is_fp8 ? 1 << 7 : 1;
            mask = both(0xbf80, 0x00ff);
            exponent = both(0, 0x4800);
            addend = both(0, 0xc880);
        } else {
            /* FP8: times 2^120. INT8: 128 plus the low bits, less 128 or 256 by the top bit. */
            place = is_fp8 ? 1 << 4 : 1;
            mask = both(0x87f0, 0x007f);
            exponent = both(0, 0x4300);
            factor = both(0x7b80, 0x3f80);
            top_bit = both(0, 0x0080);
            addend = both(0, 0xc380);
        }
    }

    KB_MEMBER uint32_t operator()(uint32_t low, uint32_t high, uint32_t selector) const {
        uint32_t codes;
        asm("prmt.b32 %0, %1, %2, %3;" : "=r"(codes) : "r"(low), "r"(high), "r"(selector));
        const uint32_t moved = codes * place & mask | exponent;
        if constexpr (DTYPE == GPU_F16)
            return add_pairs<DTYPE>(moved, addend);
        else
            return multiply_add_bf16(moved, factor, codes & top_bit ^ addend);
    }
};

#endif
