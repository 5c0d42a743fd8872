/* Loads and stores at any alignment and at the ragged end of a tensor: one wide access where that
 * is possible, bytes otherwise. `valid` counts what lies inside the tensor, and may be negative or
 * more than is asked for; the rest reads as zero. Loading is apart from unpacking, so that a kernel
 * can start all its loads before it waits for one. */
#ifndef KBIT_GPU_ACCESS_H
#define KBIT_GPU_ACCESS_H

#include "backends/gpu/dialect.h"

#include "backends/gpu/kernel_list.h"
#include "backends/gpu/params.h"

/* Defines name_f32, name_f16 and name_bf16, which run `body` with a constant `dtype`. */
#define KB_KERNEL_FOR_DTYPE(name, params_type, resident, dtype_value, body)                        \
    KB_KERNEL(name, params_type, resident) {                                                       \
        const int dtype = dtype_value;                                                             \
        body                                                                                       \
    }
#define KB_KERNEL_EACH_DTYPE(name, params_type, resident, body)                                    \
    KB_KERNEL_FOR_DTYPE(name##_f32, params_type, resident, GPU_F32, body)                          \
    KB_KERNEL_FOR_DTYPE(name##_f16, params_type, resident, GPU_F16, body)                          \
    KB_KERNEL_FOR_DTYPE(name##_bf16, params_type, resident, GPU_BF16, body)

KB_FN int64_t min_i64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

KB_FN uint32_t min_u32(uint32_t a, uint32_t b) {
    return a < b ? a : b;
}

KB_FN uint32_t max_u32(uint32_t a, uint32_t b) {
    return a > b ? a : b;
}

KB_FN int64_t clamp_i64(int64_t value, int64_t low, int64_t high) {
    return value < low ? low : min_i64(value, high);
}

KB_FN int64_t divide_up(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

KB_FN int valid_part(int64_t remaining, int most) {
    return (int)clamp_i64(remaining, 0, most);
}

KB_FN bool is_aligned(KB_GLOBAL const void *at, uint32_t bytes) {
    return ((uint32_t)(uint64_t)at & (bytes - 1)) == 0;
}

/* `width` is 4 or 8 bytes. */
KB_FN uint64_t load_word(KB_GLOBAL const uint8_t *at, int valid, int width) {
    if (valid >= width && is_aligned(at, width))
        return width == 4 ? *(KB_GLOBAL const uint32_t *)at : *(KB_GLOBAL const uint64_t *)at;
    uint64_t word = 0;
    KB_NO_UNROLL
    for (int i = 0; i < valid && i < width; i++)
        word |= (uint64_t)at[i] << (8 * i);
    return word;
}

KB_FN void store_word(KB_GLOBAL uint8_t *at, int valid, uint64_t word) {
    if (valid >= 8 && is_aligned(at, 8)) {
        *(KB_GLOBAL uint64_t *)at = word;
        return;
    }
    KB_NO_UNROLL
    for (int i = 0; i < valid && i < 8; i++)
        at[i] = (uint8_t)(word >> (8 * i));
}

KB_FN u32x4 make_chunk(uint32_t x, uint32_t y, uint32_t z, uint32_t w) {
    u32x4 chunk;
    chunk.x = x;
    chunk.y = y;
    chunk.z = z;
    chunk.w = w;
    return chunk;
}

KB_FN uint32_t chunk_word(u32x4 chunk, int i) {
    return i == 0 ? chunk.x : i == 1 ? chunk.y : i == 2 ? chunk.z : chunk.w;
}

KB_FN uint32_t chunk_byte(u32x4 chunk, int i) {
    return chunk_word(chunk, i / 4) >> (8 * (i % 4)) & 0xffU;
}

KB_FN u32x4 load_chunk(KB_GLOBAL const uint8_t *at, int valid) {
    if (valid >= 16 && is_aligned(at, 16))
        return *(KB_GLOBAL const u32x4 *)at;
    u32x4 chunk = make_chunk(0, 0, 0, 0);
    KB_NO_UNROLL
    for (int i = (valid < 16 ? valid : 16) - 1; i >= 0; i--)
        chunk = make_chunk(chunk.x << 8 | at[i], chunk.y << 8 | chunk.x >> 24,
                           chunk.z << 8 | chunk.y >> 24, chunk.w << 8 | chunk.z >> 24);
    return chunk;
}

KB_FN void store_chunk(KB_GLOBAL uint8_t *at, int valid, u32x4 chunk) {
    if (valid >= 16 && is_aligned(at, 16)) {
        *(KB_GLOBAL u32x4 *)at = chunk;
        return;
    }
    KB_NO_UNROLL
    for (int i = 0; i < valid && i < 16; i++) {
        at[i] = (uint8_t)chunk.x;
        chunk = make_chunk(chunk.x >> 8 | chunk.y << 24, chunk.y >> 8 | chunk.z << 24,
                           chunk.z >> 8 | chunk.w << 24, chunk.w >> 8);
    }
}

KB_FN int dtype_bytes(int dtype) {
    return dtype == GPU_F32 ? 4 : 2;
}

KB_FN float widen(int dtype, uint32_t bits) {
    return dtype == GPU_F16 ? f16_to_f32((uint16_t)bits) : bf16_to_f32((uint16_t)bits);
}

KB_FN uint32_t narrow_pair(int dtype, float low, float high) {
    return dtype == GPU_F16 ? pack_f16(low, high) : pack_bf16(low, high);
}

KB_FN float load_value(int dtype, KB_GLOBAL const void *base, int64_t index) {
    if (dtype == GPU_F32)
        return ((KB_GLOBAL const float *)base)[index];
    return widen(dtype, ((KB_GLOBAL const uint16_t *)base)[index]);
}

KB_FN void store_value(int dtype, KB_GLOBAL void *base, int64_t index, float value) {
    if (dtype == GPU_F32)
        ((KB_GLOBAL float *)base)[index] = value;
    else
        ((KB_GLOBAL uint16_t *)base)[index] = (uint16_t)narrow_pair(dtype, value, 0.0F);
}

/* Eight values as they lie in memory. 16-bit types use only `low`. */
typedef struct {
    u32x4 low, high;
} raw8;

KB_FN raw8 load_raw8(int dtype, KB_GLOBAL const void *base, int64_t index, int valid) {
    KB_GLOBAL const uint8_t *at = (KB_GLOBAL const uint8_t *)base + index * dtype_bytes(dtype);
    raw8 raw;
    raw.low = load_chunk(at, valid * dtype_bytes(dtype));
    raw.high = dtype == GPU_F32 ? load_chunk(at + 16, valid * 4 - 16) : make_chunk(0, 0, 0, 0);
    return raw;
}

KB_FN void unpack8(int dtype, raw8 raw, float *values) {
    if (dtype == GPU_F32) {
        KB_UNROLL
        for (int i = 0; i < 8; i++)
            values[i] = f32_from_bits(chunk_word(i < 4 ? raw.low : raw.high, i % 4));
    } else if (dtype == GPU_F16) {
        KB_UNROLL
        for (int i = 0; i < 8; i++)
            values[i] = f16_to_f32((uint16_t)(chunk_word(raw.low, i / 2) >> (16 * (i % 2))));
    } else {
        KB_UNROLL
        for (int i = 0; i < 8; i++) {
            const uint32_t pair = chunk_word(raw.low, i / 2);
            values[i] = f32_from_bits(i % 2 ? pair & 0xffff0000U : pair << 16);
        }
    }
}

KB_FN void load8(int dtype, KB_GLOBAL const void *base, int64_t index, int valid, float *values) {
    unpack8(dtype, load_raw8(dtype, base, index, valid), values);
}

typedef struct {
    raw8 part[2];
} raw16;

KB_FN raw16 load_raw16(int dtype, KB_GLOBAL const void *base, int64_t index, int valid) {
    raw16 raw;
    raw.part[0] = load_raw8(dtype, base, index, valid);
    raw.part[1] = load_raw8(dtype, base, index + 8, valid - 8);
    return raw;
}

KB_FN void unpack16(int dtype, raw16 raw, float *values) {
    unpack8(dtype, raw.part[0], values);
    unpack8(dtype, raw.part[1], values + 8);
}

KB_FN void load16(int dtype, KB_GLOBAL const void *base, int64_t index, int valid, float *values) {
    unpack16(dtype, load_raw16(dtype, base, index, valid), values);
}

KB_FN void store8(int dtype, KB_GLOBAL void *base, int64_t index, int valid, const float *v) {
    KB_GLOBAL uint8_t *at = (KB_GLOBAL uint8_t *)base + index * dtype_bytes(dtype);
    if (dtype == GPU_F32) {
        KB_UNROLL
        for (int i = 0; i < 8; i += 4)
            store_chunk(at + 4 * i, 4 * (valid - i),
                        make_chunk(f32_bits(v[i]), f32_bits(v[i + 1]), f32_bits(v[i + 2]),
                                   f32_bits(v[i + 3])));
    } else {
        store_chunk(at, 2 * valid,
                    make_chunk(narrow_pair(dtype, v[0], v[1]), narrow_pair(dtype, v[2], v[3]),
                               narrow_pair(dtype, v[4], v[5]), narrow_pair(dtype, v[6], v[7])));
    }
}

#endif
