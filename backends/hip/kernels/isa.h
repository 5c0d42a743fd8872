/* What differs between AMD's architectures, so that the tuned kernels need not know.
 *
 * matrix_multiply adds a · bᵀ to a wave's 16 x 16 sums, over MATRIX_STEP_BYTES of K. Lane l
 * brings a piece of row l % 16 of each operand, and holds sums of column l % 16. Both operands
 * order K alike, so which part of it a lane brings does not matter. */
#ifndef KBIT_HIP_ISA_H
#define KBIT_HIP_ISA_H

#include "backends/gpu/kernels/access.h"
#include "backends/hip/tuned.h"

#if defined(__GFX9__)
#define WAVE 64
#else
#define WAVE 32
#endif
#define WAVES (GPU_GROUP / WAVE)

/* The form of WMMA. gfx117x has that of RDNA 4, and gfx125x a third, which no kernel here uses. */
#if defined(__gfx1250__) || defined(__gfx12_5_generic__)
#elif defined(__GFX12__) || defined(__gfx1170__) || defined(__gfx11_7_generic__)
#define WMMA_RDNA4
#elif defined(__GFX11__)
#define WMMA_RDNA3
#endif

#define TYPE_INT8 0 /* beside GPU_F16 and GPU_BF16 */

#define VECTOR(type, length) type __attribute__((ext_vector_type(length)))
typedef VECTOR(half, 2) f16x2;
typedef VECTOR(half, 4) f16x4;
typedef VECTOR(half, 8) f16x8;
typedef VECTOR(half, 16) f16x16;
typedef VECTOR(short, 2) i16x2;
typedef VECTOR(short, 4) i16x4;
typedef VECTOR(short, 8) i16x8;
typedef VECTOR(short, 16) i16x16;
typedef VECTOR(int, 2) i32x2;
typedef VECTOR(int, 4) i32x4;
typedef VECTOR(int, 8) i32x8;
typedef VECTOR(uint32_t, 8) u32x8;
typedef VECTOR(float, 4) f32x4;
typedef VECTOR(float, 8) f32x8;
#define AS(type, value) __builtin_astype(value, type)

/* The same in every lane, which lets the compiler keep what follows from it in scalar registers. */
KB_FN uint32_t wave_id(void) {
    return (uint32_t)__builtin_amdgcn_readfirstlane((int)(thread_id() / WAVE));
}

KB_FN uint32_t lane_id(void) {
    return thread_id() % WAVE;
}

/* Each byte of `selectors` picks one of eight bytes: 0 to 3 from `low`, 4 to 7 from `high`. */
KB_FN uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
    return __builtin_amdgcn_perm(high, low, selectors);
}

/* Adds the products of two pairs of 16-bit values. */
KB_FN float dot2(int dtype, uint32_t a, uint32_t b, float sum) {
#if __has_builtin(__builtin_amdgcn_fdot2)
    if (dtype == GPU_F16)
        return __builtin_amdgcn_fdot2(AS(f16x2, a), AS(f16x2, b), sum, false);
#endif
#if __has_builtin(__builtin_amdgcn_fdot2_f32_bf16)
    if (dtype == GPU_BF16)
        return __builtin_amdgcn_fdot2_f32_bf16(AS(i16x2, a), AS(i16x2, b), sum, false);
#endif
    return f32_fma(widen(dtype, a >> 16), widen(dtype, b >> 16),
                   f32_fma(widen(dtype, a), widen(dtype, b), sum));
}

#if defined(WMMA_RDNA3)

/* RDNA 3: both halves of the wave bring the same 32 bytes. */
#define MATRIX_STEP_BYTES 32
#define MATRIX_LANE_SUMS 8
#define MATRIX_SUM_ROW(lane, i) (2 * (i) + (lane) / 16)
typedef u32x8 matrix_operand;
typedef f32x8 matrix_sums;

KB_FN matrix_operand load_operand(KB_LOCAL const u32x4 *step) {
    return __builtin_shufflevector(step[0], step[1], 0, 1, 2, 3, 4, 5, 6, 7);
}

#define WMMA(type) __builtin_amdgcn_wmma_##type##_w32

KB_FN matrix_sums matrix_multiply(int type, matrix_operand a, matrix_operand b, matrix_sums sums) {
    if (type == GPU_F16)
        return WMMA(f32_16x16x16_f16)(AS(f16x16, a), AS(f16x16, b), sums);
    if (type == GPU_BF16)
        return WMMA(f32_16x16x16_bf16)(AS(i16x16, a), AS(i16x16, b), sums);
    i32x8 whole = AS(i32x8, sums);
    whole = WMMA(i32_16x16x16_iu8)(true, AS(i32x4, a.lo), true, AS(i32x4, b.lo), whole, false);
    whole = WMMA(i32_16x16x16_iu8)(true, AS(i32x4, a.hi), true, AS(i32x4, b.hi), whole, false);
    return AS(f32x8, whole);
}

#elif defined(WMMA_RDNA4) || defined(__gfx908__) || defined(__gfx90a__) || defined(__gfx942__) ||  \
    defined(__gfx950__) || defined(__gfx9_4_generic__)

/* RDNA 4 and CDNA: each set of 16 lanes brings a chunk of its own. */
#define MATRIX_STEP_BYTES (WAVE / 16 * CHUNK_BYTES)
#define MATRIX_LANE_SUMS (16 * 16 / WAVE)
#define MATRIX_SUM_ROW(lane, i) ((lane) / 16 * MATRIX_LANE_SUMS + (i))
typedef u32x4 matrix_operand;
typedef VECTOR(float, MATRIX_LANE_SUMS) matrix_sums;

KB_FN matrix_operand load_operand(KB_LOCAL const u32x4 *step) {
    return step[lane_id() / 16];
}

#if defined(WMMA_RDNA4)

#define WMMA(type) __builtin_amdgcn_wmma_##type##_w32_gfx12

KB_FN matrix_sums matrix_multiply(int type, matrix_operand a, matrix_operand b, matrix_sums sums) {
    if (type == GPU_F16)
        return WMMA(f32_16x16x16_f16)(AS(f16x8, a), AS(f16x8, b), sums);
    if (type == GPU_BF16)
        return WMMA(f32_16x16x16_bf16)(AS(i16x8, a), AS(i16x8, b), sums);
    i32x8 whole = AS(i32x8, sums);
    whole = WMMA(i32_16x16x16_iu8)(true, AS(i32x2, a.lo), true, AS(i32x2, b.lo), whole, false);
    whole = WMMA(i32_16x16x16_iu8)(true, AS(i32x2, a.hi), true, AS(i32x2, b.hi), whole, false);
    return AS(f32x8, whole);
}

#else

/* An instruction takes `piece` of each operand, so a chunk needs one, two or four of them. */
#define MFMA(name, piece, a, b, sums)                                                              \
    __builtin_amdgcn_mfma_##name(AS(piece, a), AS(piece, b), sums, 0, 0, 0)
#define MFMA_TWICE(name, piece, a, b, sums)                                                        \
    MFMA(name, piece, (a).hi, (b).hi, MFMA(name, piece, (a).lo, (b).lo, sums))
#define MFMA_FOUR_TIMES(name, piece, a, b, sums)                                                   \
    MFMA_TWICE(name, piece, (a).hi, (b).hi, MFMA_TWICE(name, piece, (a).lo, (b).lo, sums))

#if defined(__gfx950__)
typedef VECTOR(__bf16, 8) bf16x8;
#define MFMA_F16(...) MFMA(f32_16x16x32_f16, f16x8, __VA_ARGS__)
#define MFMA_BF16(...) MFMA(f32_16x16x32_bf16, bf16x8, __VA_ARGS__)
#define MFMA_INT8(...) MFMA(i32_16x16x64_i8, i32x4, __VA_ARGS__)
#else
#define MFMA_F16(...) MFMA_TWICE(f32_16x16x16f16, f16x4, __VA_ARGS__)
#if defined(__gfx908__)
#define MFMA_BF16(...) MFMA_FOUR_TIMES(f32_16x16x8bf16, i16x2, __VA_ARGS__)
#else
#define MFMA_BF16(...) MFMA_TWICE(f32_16x16x16bf16_1k, i16x4, __VA_ARGS__)
#endif
#if defined(__gfx908__) || defined(__gfx90a__)
#define MFMA_INT8(...) MFMA_FOUR_TIMES(i32_16x16x16i8, int, __VA_ARGS__)
#else
#define MFMA_INT8(...) MFMA_TWICE(i32_16x16x32_i8, int64_t, __VA_ARGS__)
#endif
#endif

KB_FN matrix_sums matrix_multiply(int type, matrix_operand a, matrix_operand b, matrix_sums sums) {
    if (type == GPU_F16)
        return MFMA_F16(a, b, sums);
    if (type == GPU_BF16)
        return MFMA_BF16(a, b, sums);
    return AS(f32x4, MFMA_INT8(a, b, AS(i32x4, sums)));
}

#endif
#endif

#endif
