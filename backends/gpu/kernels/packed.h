/* Decoding packed weights, which are found by row and column: those with row blocks, 16-bit scales,
 * zero points, factors or 8-bit codes. Kernels have an instance of their own for these, so that the
 * formats of weight4.h pay nothing for them. */
#ifndef KBIT_GPU_PACKED_H
#define KBIT_GPU_PACKED_H

#include "backends/gpu/kernels/weight4.h"

/* What a kernel's instance decodes. */
#define FLAT_NIBBLES 0 /* by weight4.h */
#define PACKED_NIBBLES 1
#define PACKED_BYTES 2

/* value = (code's value - (zero_point - INT4_ZERO)) * scale */
typedef struct {
    float scale;
    uint32_t zero_point;
} block_scale;

KB_FN bool has_byte_codes(const weight_params *weight) {
    return (weight->traits & TRAITS_OF_BYTE_CODES) != 0;
}

/* Only with exact_reciprocal, which also keeps each aligned run of 16 columns in one block. */
KB_FN uint32_t block_of_run(const weight_params *weight, uint32_t column) {
    return (uint32_t)((uint64_t)(column / 8) * weight->block_reciprocal >> 32);
}

/* With the tests outside the loops, all the loads start before the first is needed. */
KB_FN void load_block_scales(const weight_params *weight, int count, const int64_t *rows,
                             const uint32_t *blocks, block_scale *out) {
#define EACH_BLOCK(statement)                                                                      \
    KB_UNROLL                                                                                      \
    for (int i = 0; i < count; i++) {                                                              \
        const int64_t block = rows[i] * weight->row_blocks + blocks[i];                            \
        (void)block;                                                                               \
        statement;                                                                                 \
    }
    EACH_BLOCK(out[i].zero_point = INT4_ZERO)
    if (weight->zero_points) {
        EACH_BLOCK(out[i].zero_point = weight->zero_points[block])
    }
    if (weight->absmax) {
        EACH_BLOCK(out[i].scale = weight->absmax[block])
    } else if (weight->half_scales) {
        EACH_BLOCK(out[i].scale = widen(weight->scale_dtype, weight->half_scales[block]))
    } else {
        EACH_BLOCK(out[i].scale = weight->nested_values[weight->scale_codes[block]])
        if (weight->factors) {
            EACH_BLOCK(out[i].scale *= weight->factors[weight->factor_per_row ? rows[i] : 0])
        }
    }
#undef EACH_BLOCK
}

KB_FN block_scale load_block_scale(const weight_params *weight, int64_t row, uint32_t block) {
    block_scale scale;
    load_block_scales(weight, 1, &row, &block, &scale);
    return scale;
}

KB_FN float zero_of(block_scale scale) {
    return (float)scale.zero_point - INT4_ZERO;
}

/* The values of four 8-bit codes. Both kinds become f16 by masks, without a branch: E4M3 is 256
 * times the f16 that has its fields, and a byte under the exponent of 1024 is added to that. */
KB_FN void byte_code_values(const weight_params *weight, uint32_t word, float *out) {
    const bool is_fp8 = weight->traits & TRAIT_FP8_CODES;
    KB_UNROLL
    for (int odd = 0; odd < 2; odd++) {
        const uint32_t on_top = odd ? word : word << 8;
        const uint32_t pair = (on_top & (is_fp8 ? 0x80008000U : 0U)) | (is_fp8 ? 0U : 0x64006400U) |
                              (on_top >> (is_fp8 ? 1 : 8) & (is_fp8 ? 0x3f803f80U : 0x00ff00ffU));
        KB_UNROLL
        for (int i = 0; i < 2; i++)
            out[2 * i + odd] = f32_fma(f16_to_f32((uint16_t)(pair >> (16 * i))),
                                       is_fp8 ? 256.0F : 1.0F, is_fp8 ? -0.0F : -1152.0F);
    }
}

/* Eight codes of one block. 4-bit ones lie in `low` alone. */
KB_FN void decode_packed(const weight_params *weight, KB_LOCAL const float *values, bool bytes,
                         uint32_t low, uint32_t high, block_scale scale, float *out) {
    if (bytes) {
        byte_code_values(weight, low, out);
        byte_code_values(weight, high, out + 4);
    } else {
        look_up_nibbles(weight, values, low, 1.0F, out);
        KB_UNROLL
        for (int i = 0; i < 8; i++)
            out[i] -= zero_of(scale);
    }
    KB_UNROLL
    for (int i = 0; i < 8; i++)
        out[i] *= scale.scale;
}

KB_FN KB_GLOBAL const uint8_t *packed_codes(const weight_params *weight, bool bytes, int64_t row,
                                            uint32_t column) {
    return weight->codes + ((row * weight->row_length + column) >> (bytes ? 0 : 1));
}

KB_FN float decode_packed_value(const weight_params *weight, KB_LOCAL const float *values,
                                int64_t row, uint32_t column) {
    const bool bytes = has_byte_codes(weight);
    const uint32_t code = *packed_codes(weight, bytes, row, column);
    const block_scale scale = load_block_scale(weight, row, column / weight->block_size);
    float value[4];
    if (bytes)
        byte_code_values(weight, code, value);
    else
        value[0] = values[nibble(high_nibble_first(weight, code), (int)(column % 2))];
    return (value[0] - zero_of(scale)) * scale.scale;
}

/* As decode_run4. The run may go on into later blocks and rows. */
KB_FN void decode_packed_run(const weight_params *weight, KB_LOCAL const float *values, int64_t row,
                             uint32_t column, int valid, float *out) {
    if (valid >= 8 && weight->exact_reciprocal && column % 8 == 0 &&
        column + 8 <= weight->row_length) {
        const bool bytes = has_byte_codes(weight);
        const uint64_t word =
            load_word(packed_codes(weight, bytes, row, column), bytes ? 8 : 4, bytes ? 8 : 4);
        decode_packed(weight, values, bytes, (uint32_t)word, (uint32_t)(word >> 32),
                      load_block_scale(weight, row, block_of_run(weight, column)), out);
        return;
    }
    KB_UNROLL
    for (int i = 0; i < 8; i++)
        out[i] = 0.0F;
    /* Shifting the values along keeps this loop rolled and them in registers. */
    KB_NO_UNROLL
    for (int done = 0; done < 8; done++) {
        KB_UNROLL
        for (int i = 0; i < 7; i++)
            out[i] = out[i + 1];
        out[7] = done < valid ? decode_packed_value(weight, values, row, column) : 0.0F;
        if (++column == weight->row_length) {
            column = 0;
            row++;
        }
    }
}

/* A run of a row of `length` values, by the decoder that the instance has. */
KB_FN void decode_run(const weight_params *weight, KB_LOCAL const float *values, bool packed,
                      float offset, int64_t length, int64_t row, int64_t column, int valid,
                      float *out) {
    if (packed)
        decode_packed_run(weight, values, row, (uint32_t)column, valid, out);
    else
        decode_run4(weight, values, offset, row * length + column, valid, out);
}

#endif
