/* Decodes two vectors of scales at a time, with the bits of weight4_scale. */
#ifndef KBIT_CPU_VECTOR_SCALES_H
#define KBIT_CPU_VECTOR_SCALES_H

#include "backends/cpu/kernels/portable.h"
#include "backends/cpu/vector/bytes.h"

enum { SCALE_BATCH = 2 * LANES };

/* Only a NaN's magnitude carries into the top bit of the exponent, which makes it a NaN again. */
CPU_INLINE void e4m3_scales(vf scales[2], const uint8_t *codes, float factor) {
    const vh halves = e4m3_as_f16(codes);
    v_widen_f16(scales, halves | ((halves + 0x80) & 0x4000));
    UNROLLED_FOR (int i = 0; i < 2; i++)
        scales[i] *= E4M3_UNIT * factor;
}

/* The top bit of the fraction makes code 0 a subnormal, and code 255 a NaN. */
CPU_INLINE vf e8m0_scales(const uint8_t *codes) {
    const vu exponents = v_load_bytes(codes);
    return (vf)(exponents << 23 | ((vu)((exponents == 0) | (exponents == UINT8_MAX)) & 0x400000U));
}

CPU_INLINE vf v_zeros(const uint8_t *zero_points) {
    return v_real(v_load_bytes(zero_points) - INT4_ZERO);
}

/* Whole batches, of which the last may pass `count`. */
CPU_INLINE void decode_batches(float *out, kbit_codebook_id codebook, kbit_dtype dtype,
                               const void *stored, float factor, int64_t count) {
    for (int64_t at = 0; at < count; at += SCALE_BATCH) {
        const uint8_t *codes = (const uint8_t *)stored + at;
        vf scales[2];
        if (codebook == KBIT_CODEBOOK_E4M3)
            e4m3_scales(scales, codes, factor);
        UNROLLED_FOR (int64_t i = 0; i < 2; i++) {
            if (codebook == KBIT_CODEBOOK_E8M0)
                scales[i] = e8m0_scales(codes + i * LANES);
            else if (!codebook)
                scales[i] = v_load(stored, dtype, at + i * LANES);
            v_store(out, KBIT_F32, at + i * LANES, scales[i]);
        }
    }
}

/* As cpu_codec_kernels.scales. */
CPU_INLINE void decode_scales(float *out, const cpu_weight4 *weight, weight4_block block,
                              int64_t count) {
    const bool can_pass = block.number + count + SCALE_BATCH <= weight->blocks;
    if (can_pass && weight->scales) {
        WITH_DTYPE(
            weight->scale_dtype,
            decode_batches(out, 0, DTYPE, input_at(weight->scales, DTYPE, block.number), 1, count));
        return;
    }
    const float factor = weight4_row_factor(weight, block.row);
    if (can_pass && weight->scale_codebook == KBIT_CODEBOOK_E8M0)
        decode_batches(out, KBIT_CODEBOOK_E8M0, KBIT_F32, weight->scale_codes + block.number, 1,
                       count);
    else if (can_pass && weight->scale_codebook && f32_is_finite(E4M3_UNIT * factor))
        decode_batches(out, KBIT_CODEBOOK_E4M3, KBIT_F32, weight->scale_codes + block.number,
                       factor, count);
    else
        portable_scales(out, weight, block, count);
}

/* The next SCALE_BATCH blocks, or as many as there are. `zeros` may be NULL. */
CPU_INLINE void fetch_scale_batch(float *scales, float *zeros, const cpu_weight4 *weight,
                                  weight4_block block) {
    const int64_t left = weight->blocks - block.number;
    if (left < SCALE_BATCH) {
        portable_scales(scales, weight, block, left);
        if (zeros)
            portable_zeros(zeros, weight->zero_points + block.number, left);
        return;
    }
    decode_scales(scales, weight, block, SCALE_BATCH);
    for (int64_t at = 0; zeros && at < SCALE_BATCH; at += LANES)
        v_store(zeros, KBIT_F32, at, v_zeros(weight->zero_points + block.number + at));
}

#endif
