/* Tile kernels on AMX. A panel's rows are already in the layout of its first operand, and a vector
 * of packed activations in that of its second. Registers 0 to 3 hold two by two tiles of sums,
 * 4 and 5 the weights, and 6 and 7 the activations. */
#include <immintrin.h>

#include "backends/cpu/x86/x86.h"

enum {
    SIDE = 16, /* of a tile, in words */
    ROW_BYTES = 4 * SIDE,
    PANEL_ROW_BYTES = 4 * PANEL_STRIDE,
    DOT4_MAX_ROWS = 3,
};

#define EACH_TILE(value) value, value, value, value, value, value, value, value

static void begin(void) {
    static const struct {
        _Alignas(CACHE_LINE) uint8_t palette;
        uint8_t reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {.palette = 1, .row_bytes = {EACH_TILE(ROW_BYTES)}, .rows = {EACH_TILE(SIDE)}};
    _tile_loadconfig(&shapes);
}

static void end(void) {
    _tile_release();
}

/* The intrinsics paste register numbers into assembly, so only macros can pass them on. */
#define OPEN_SUMS(number, sums)                                                                    \
    if (tile.accumulate)                                                                           \
        _tile_loadd(number, sums, ROW_BYTES);                                                      \
    else                                                                                           \
        _tile_zero(number)

#define MULTIPLY(integers, sums, weights, activations)                                             \
    if (integers)                                                                                  \
        _tile_dpbssd(sums, weights, activations);                                                  \
    else                                                                                           \
        _tile_dpbf16ps(sums, weights, activations)

CPU_INLINE void multiply_vectors(const cpu_tile tile, bool both, bool integers) {
    const int64_t lower_weights = (int64_t)SIDE * PANEL_STRIDE;
    const int64_t lower_sums = (int64_t)SIDE * SIDE;
    uint32_t *left = tile.sums;
    uint32_t *right = both ? left + tile.sums_stride : NULL;
    /* gcc's tile loads do not say that they read memory. */
    __asm__ volatile("" ::: "memory");
    OPEN_SUMS(0, left);
    OPEN_SUMS(1, left + lower_sums);
    if (both) {
        OPEN_SUMS(2, right);
        OPEN_SUMS(3, right + lower_sums);
    }
    for (int64_t word = 0; word < tile.words; word += SIDE) {
        /* Activations pass by once for each panel, and must not push it out of the cache. */
        _tile_stream_loadd(6, tile.activations + word * SIDE, ROW_BYTES);
        _tile_loadd(4, tile.weights + word, PANEL_ROW_BYTES);
        MULTIPLY(integers, 0, 4, 6);
        _tile_loadd(5, tile.weights + lower_weights + word, PANEL_ROW_BYTES);
        MULTIPLY(integers, 1, 5, 6);
        for (int64_t line = 0; line < tile.upcoming_lines; line++)
            prefetch_at(tile.upcoming, (word / SIDE * tile.upcoming_lines + line) * CACHE_LINE);
        if (both) {
            _tile_stream_loadd(7, tile.activations + (PANEL_WORDS + word) * SIDE, ROW_BYTES);
            MULTIPLY(integers, 2, 4, 7);
            MULTIPLY(integers, 3, 5, 7);
        }
    }
    _tile_stored(0, left, ROW_BYTES);
    _tile_stored(1, left + lower_sums, ROW_BYTES);
    if (both) {
        _tile_stored(2, right, ROW_BYTES);
        _tile_stored(3, right + lower_sums, ROW_BYTES);
    }
}

static void multiply_bf16(const cpu_tile *tile) {
    multiply_vectors(*tile, tile->vectors == 2, false);
}

static void multiply_int8(const cpu_tile *tile) {
    multiply_vectors(*tile, tile->vectors == 2, true);
}

static cpu_tile_kernel tile_kernel(cpu_word word, void (*multiply)(const cpu_tile *)) {
    return (cpu_tile_kernel){"amx-tiles", word, 2 * (int64_t)SIDE, SIDE, SIDE, multiply,
                             begin,       end};
}

void cpu_fill_amx(cpu_kernels *kernels) {
    kernels->tile_bf16 = tile_kernel(WORD_BF16, multiply_bf16);
    kernels->tile_int8 = tile_kernel(WORD_I8, multiply_int8);
    /* These processors multiply f32 faster than vdpbf16ps does bf16. */
    kernels->dot4_bf16 = kernels->dot4_f32;
    kernels->dot4_bf16.max_rows = DOT4_MAX_ROWS;
}
