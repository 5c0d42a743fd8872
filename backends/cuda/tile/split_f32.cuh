/* An f32 as the exact sum of three bf16 terms, which tensor cores can multiply. */
#ifndef KBIT_CUDA_TILE_SPLIT_F32_CUH
#define KBIT_CUDA_TILE_SPLIT_F32_CUH

#include "backends/cuda/isa/ptx.cuh"

#include "backends/cuda/tile/params.h"

/* Gives the leading term of both values, packed, and leaves the rest in them. */
KB_FN uint32_t take_terms(float &low, float &high) {
    const uint32_t terms = high_halves(f32_bits(low), f32_bits(high));
    low -= f32_from_bits(f32_bits(low) & 0xffff0000U);
    high -= f32_from_bits(f32_bits(high) & 0xffff0000U);
    return terms;
}

#endif
