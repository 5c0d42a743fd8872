/* Tile kernels on AMX. A panel's rows are already in the layout of its first operand, and a vector
 * of packed activations in that of its second. Registers 0 to 3 hold two by two tiles of sums,
 * 4 and 5 the weights, and 6 and 7 the activations. */
#include "backends/cpu/x86/amx.h"

#include "backends/cpu/x86/rounded.h"
#include "backends/cpu/x86/x86.h"

enum { FEWEST_ROWS_FOR_MATRIX_DOTS = 3, GROUP_WORDS = ROUNDED_GROUP / 4, STEP_WORDS = STEP / 4 };

#define EACH_TILE(value) value, value, value, value, value, value, value, value

static void begin(void) {
    static const tile_shapes shapes = {
        .palette = 1, .row_bytes = {EACH_TILE(ROW_BYTES)}, .rows = {EACH_TILE(SIDE)}};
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

CPU_INLINE void multiply_step(const cpu_tile *tile, int64_t word, bool both, bool integers) {
    /* Activations pass by once for each panel, and must not push it out of the cache. */
    _tile_stream_loadd(6, tile->activations + word * SIDE, ROW_BYTES);
    _tile_loadd(4, tile->weights + word, PANEL_ROW_BYTES);
    MULTIPLY(integers, 0, 4, 6);
    _tile_loadd(5, tile->weights + (int64_t)SIDE * PANEL_STRIDE + word, PANEL_ROW_BYTES);
    MULTIPLY(integers, 1, 5, 6);
    if (both) {
        _tile_stream_loadd(7, tile->activations + (PANEL_WORDS + word) * SIDE, ROW_BYTES);
        MULTIPLY(integers, 2, 4, 7);
        MULTIPLY(integers, 3, 5, 7);
    }
}

CPU_INLINE void prefetch_share(const cpu_tile *tile, int64_t share) {
    for (int64_t line = 0; line < tile->upcoming_lines; line++)
        prefetch_at(tile->upcoming, (share * tile->upcoming_lines + line) * CACHE_LINE);
}

CPU_INLINE void multiply_tiles(const cpu_tile tile, bool both, bool integers) {
    const int64_t lower_sums = (int64_t)SIDE * SIDE;
    uint32_t *left = tile.sums;
    uint32_t *right = both ? left + tile.sums_stride : NULL;
    tiles_may_read(left);
    OPEN_SUMS(0, left);
    OPEN_SUMS(1, left + lower_sums);
    if (both) {
        OPEN_SUMS(2, right);
        OPEN_SUMS(3, right + lower_sums);
    }
    for (int64_t word = 0; word < tile.words; word += SIDE) {
        multiply_step(&tile, word, both, integers);
        prefetch_share(&tile, word / SIDE);
    }
    _tile_stored(0, left, ROW_BYTES);
    _tile_stored(1, left + lower_sums, ROW_BYTES);
    if (both) {
        _tile_stored(2, right, ROW_BYTES);
        _tile_stored(3, right + lower_sums, ROW_BYTES);
    }
}

static void multiply_bf16(const cpu_tile *tile) {
    multiply_tiles(*tile, tile->vectors == 2, false);
}

static void multiply_int8(const cpu_tile *tile) {
    multiply_tiles(*tile, tile->vectors == 2, true);
}

/* The whole sums of a group, in the order of their registers. */
typedef vu group_sums[4][SIDE];

CPU_INLINE void add_tile(const cpu_tile *tile, int64_t group, int64_t number, group_sums sums) {
    UNROLLED_FOR (int64_t row = 0; row < SIDE; row++)
        add_group(tile, group, number / 2, number % 2 * SIDE + row, sums[number][row]);
}

/* The vector units scale the sums of each group while the matrix unit makes those of the next. */
CPU_INLINE void multiply_groups(const cpu_tile tile, bool both) {
    const int64_t tiles = both ? 4 : 2;
    const int64_t groups = ceil_div(tile.words, GROUP_WORDS);
    group_sums sums;
    tiles_may_read(sums);
    for (int64_t group = 0; group < groups; group++) {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
        UNROLLED_FOR (int64_t i = 0; i < GROUP_WORDS / SIDE; i++) {
            const int64_t word = group * GROUP_WORDS + i * SIDE;
            if (word < tile.words)
                multiply_step(&tile, word, both, true);
            if (word % STEP_WORDS == 0)
                prefetch_share(&tile, word / STEP_WORDS);
            if (group > 0 && i < tiles)
                add_tile(&tile, group - 1, i, sums);
        }
        _tile_stored(0, sums[0], ROW_BYTES);
        _tile_stored(1, sums[1], ROW_BYTES);
        if (both) {
            _tile_stored(2, sums[2], ROW_BYTES);
            _tile_stored(3, sums[3], ROW_BYTES);
        }
    }
    for (int64_t i = 0; groups > 0 && i < tiles; i++)
        add_tile(&tile, groups - 1, i, sums);
}

static void multiply_rounded(const cpu_tile *tile) {
    if (tile->vectors == 2)
        multiply_groups(*tile, true);
    else
        multiply_groups(*tile, false);
}

static cpu_tile_kernel amx_kernel(cpu_word word, void (*multiply)(const cpu_tile *)) {
    return (cpu_tile_kernel){"amx-tiles", word, 2 * (int64_t)SIDE, SIDE, SIDE, multiply,
                             begin,       end};
}

void cpu_fill_amx(cpu_kernels *kernels) {
    kernels->product.tile_bf16 = amx_kernel(WORD_BF16, multiply_bf16);
    kernels->product.tile_int8 = amx_kernel(WORD_I8, multiply_int8);
    kernels->product.rounded.tile = amx_kernel(WORD_I8, multiply_rounded);
    kernels->product.rounded.tile.name = "amx-int8-tiles";
    kernels->product.rounded.tile.word_step = STEP_WORDS;
    kernels->product.strip.max_bf16_rows = SIDE;
    kernels->product.rounded.dots.max_rows = DOT_ROWS;
    kernels->product.rounded.bf16_first = FEWEST_ROWS_FOR_MATRIX_DOTS;
    kernels->product.rounded.bf16_last = SIDE;
}
