/* What the AMX kernels share. */
#ifndef KBIT_CPU_X86_AMX_H
#define KBIT_CPU_X86_AMX_H

#include <immintrin.h>

#include "backends/cpu/kernels/kernels.h"

enum {
    SIDE = 16, /* of a tile, in words */
    ROW_BYTES = 4 * SIDE,
    PANEL_ROW_BYTES = 4 * PANEL_STRIDE,
    TILES = 8,
};

typedef struct {
    _Alignas(CACHE_LINE) uint8_t palette;
    uint8_t reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} tile_shapes;

/* gcc's tile instructions do not say what memory they read. */
CPU_INLINE void tiles_may_read(const void *memory) {
    __asm__ volatile("" : : "r"(memory) : "memory");
}

#endif
