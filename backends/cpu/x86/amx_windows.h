/* gcc's macros pass a tile's stride as a long, which on Windows has too few bits for an address.
 * The build includes this before the AMX sources there. */
#ifndef KBIT_CPU_AMX_WINDOWS_H
#define KBIT_CPU_AMX_WINDOWS_H

#include <immintrin.h>
#include <stdint.h>

#define TILE_TRANSFER(instruction, base, stride, ...)                                              \
    __asm__ volatile(instruction ::"r"((const void *)(base)), "r"((int64_t)(stride)) : __VA_ARGS__)

#undef _tile_loadd_internal
#define _tile_loadd_internal(tile, base, stride)                                                   \
    TILE_TRANSFER("tileloadd (%0,%1,1), %%tmm" #tile, base, stride, )

#undef _tile_stream_loadd_internal
#define _tile_stream_loadd_internal(tile, base, stride)                                            \
    TILE_TRANSFER("tileloaddt1 (%0,%1,1), %%tmm" #tile, base, stride, )

#undef _tile_stored_internal
#define _tile_stored_internal(tile, base, stride)                                                  \
    TILE_TRANSFER("tilestored %%tmm" #tile ", (%0,%1,1)", base, stride, "memory")

#endif
