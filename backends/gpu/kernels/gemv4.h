/* The low-bit product for a few rows of x, where K is a multiple of 8 and the operands are aligned.
 *
 * A group makes 16 or 32 columns of y for a batch of rows. 32 lanes split K in runs of eight, and
 * each thread keeps the sums of 2 or 4 columns, so a decoded weight serves the whole batch. The
 * group converts x and decodes the scales once, into shared memory, while the next codes and the
 * next part of x are on their way. That leaves little but multiplications in the inner loop.
 *
 * A span is a stretch of K that has one scale in every row: a block, or less if rows start inside
 * blocks. Offsets within a tile have 32 bits, which the planner sees to. */
#ifndef KBIT_GPU_GEMV4_H
#define KBIT_GPU_GEMV4_H

#include "backends/gpu/kernels/groups.h"
#include "backends/gpu/kernels/packed.h"

#define GEMV_PARTS 8 /* of a tile's columns, each with lanes of its own */
#define GEMV_COLUMNS(batch) (GEMV_WIDTH(batch) / GEMV_PARTS)
#define GEMV_LANES (GPU_GROUP / GEMV_PARTS)
#define GEMV_STEP (8 * GEMV_LANES) /* of K */
#define GEMV_MOST_COLUMNS 4
#define GEMV_MOST_AHEAD 4

/* Shared memory holds a panel of x, and the scales of a slab of the weights. */
#define GEMV_PANEL_RUNS (2 * GPU_GROUP)
#define GEMV_PANEL_K(batch) (8 * GEMV_PANEL_RUNS / (batch))
#define GEMV_SCALES 2048
#define GEMV_SCALE_SLOTS (GEMV_SCALES + GEMV_PARTS * GEMV_MOST_COLUMNS)
#define GEMV_SLAB_K(p, batch) ((uint32_t)(GEMV_SCALES / GEMV_WIDTH(batch)) << (p)->span_shift)

/* Steps whose codes are on their way. A small batch has little work to hide their latency behind.
 * They must fit in a panel, and in the shortest slab, whose spans are 8 long. */
#define GEMV_AHEAD(batch) ((batch) == 1 ? 4 : (batch) <= 8 ? 2 : 1)

#define GEMV_SUMS_AT_ONCE 16

typedef struct {
    union {
        u32x4 x[2][GEMV_PANEL_RUNS]; /* the halves of each run lie apart, to spare bank conflicts */
        float sums[GEMV_SUMS_AT_ONCE][GPU_GROUP + 2];
    };
    float scales[GEMV_SCALE_SLOTS];
    float values[CODES4];
} gemv_shared;

/* The last tile of a row is moved back to lie inside y, and skips the columns of the one before. */
typedef struct {
    row_tile rows;
    int64_t column;
    uint32_t skipped;
    int64_t index;                 /* of its first weight */
    int packing;                   /* a constant in each kernel */
    KB_LOCAL uint8_t *zero_points; /* beside the scales, with PACKED_NIBBLES */
} gemv_tile;

/* Neighbours take the same run for different columns, which halves the time of their reads of x. */
KB_FN uint32_t gemv_lane(void) {
    return thread_id() / 2 % GEMV_LANES;
}

KB_FN uint32_t gemv_part(void) {
    return thread_id() / (2 * GEMV_LANES) * 2 + thread_id() % 2;
}

/* A thread's codes for the step that starts at `k`. Past the end of K it repeats the last run. */
KB_FN void load_codes(const matmul_params *p, int batch, const gemv_tile *tile, uint32_t k,
                      uint64_t *words) {
    const int shift = tile->packing == PACKED_BYTES ? 0 : 1;
    const uint32_t run = 8U >> shift;
    KB_GLOBAL const uint8_t *codes = p->weight.codes + (tile->index >> shift);
    const uint32_t pitch = (uint32_t)p->k >> shift;
    const uint32_t at = gemv_part() * GEMV_COLUMNS(batch) * pitch +
                        min_u32((k >> shift) + run * gemv_lane(), pitch - run);
    KB_UNROLL
    for (int c = 0; c < GEMV_COLUMNS(batch); c++)
        words[c] = shift ? *(KB_GLOBAL const uint32_t *)(codes + (at + c * pitch))
                         : *(KB_GLOBAL const uint64_t *)(codes + (at + c * pitch));
}

/* Decodes the scales of the slab that starts at `k`: one for each span, and zeros past K. */
KB_FN void share_scales(const matmul_params *p, int batch, const gemv_tile *tile, uint32_t k,
                        KB_LOCAL gemv_shared *shared) {
    enum { AT_ONCE = 4 };
    const weight_params *weight = &p->weight;
    const float offset = weight_offset(weight);
    const uint32_t threads = GPU_GROUP / GEMV_WIDTH(batch); /* for each column */
    const uint32_t spans = GEMV_SCALES / GEMV_WIDTH(batch);
    const uint32_t column = thread_id() / threads;
    const int64_t first = (tile->index + column * (uint32_t)p->k + k) >> p->span_shift;
    const uint32_t left = (uint32_t)p->k - k;
    const uint32_t last = (left >> p->span_shift) - 1;
    const uint32_t end = min_u32((left + GEMV_STEP - 8) >> p->span_shift, spans);
    const uint32_t to_block = weight->block_shift - p->span_shift;
    KB_NO_UNROLL
    for (uint32_t done = 0; done < end; done += AT_ONCE * threads) {
        const uint32_t at = done + thread_id() % threads;
        float scales[AT_ONCE];
        if (tile->packing != FLAT_NIBBLES) {
            int64_t rows[AT_ONCE];
            uint32_t blocks[AT_ONCE];
            block_scale loaded[AT_ONCE];
            KB_UNROLL
            for (int i = 0; i < AT_ONCE; i++) {
                rows[i] = tile->rows.group * p->width + tile->column + column;
                blocks[i] =
                    block_of_run(weight, k + (min_u32(at + i * threads, last) << p->span_shift));
            }
            load_block_scales(weight, AT_ONCE, rows, blocks, loaded);
            KB_UNROLL
            for (int i = 0; i < AT_ONCE; i++) {
                scales[i] = loaded[i].scale;
                if (tile->packing == PACKED_NIBBLES)
                    tile->zero_points[column * (spans + 1) + at + i * threads] =
                        (uint8_t)loaded[i].zero_point;
            }
        } else if (weight->absmax) {
            /* With the test outside the loops, all the loads start before the first is needed. */
            KB_UNROLL
            for (int i = 0; i < AT_ONCE; i++)
                scales[i] = weight_scale(weight, offset,
                                         (first + min_u32(at + i * threads, last)) >> to_block);
        } else {
            KB_UNROLL
            for (int i = 0; i < AT_ONCE; i++)
                scales[i] = weight_scale(weight, offset,
                                         (first + min_u32(at + i * threads, last)) >> to_block);
        }
        KB_UNROLL
        for (int i = 0; i < AT_ONCE; i++)
            shared->scales[column * (spans + 1) + at + i * threads] =
                at + i * threads <= last ? scales[i] : 0.0F;
    }
}

/* This thread's two runs of the panel that starts at `k`, with zeros outside x. */
KB_FN raw16 load_panel(const matmul_params *p, int dtype, int batch, const gemv_tile *tile,
                       uint32_t k) {
    const uint32_t bytes = dtype_bytes(dtype);
    KB_GLOBAL const uint8_t *x =
        (KB_GLOBAL const uint8_t *)p->x + tile->rows.first * p->ld_x * bytes;
    raw16 raw;
    KB_UNROLL
    for (int i = 0; i < 2; i++) {
        const uint32_t run = thread_id() + i * GPU_GROUP;
        const uint32_t row = run / (GEMV_PANEL_RUNS / batch);
        const uint32_t at = k + run % (GEMV_PANEL_RUNS / batch) * 8;
        KB_GLOBAL const u32x4 *chunks =
            (KB_GLOBAL const u32x4 *)(x + (row * (uint32_t)p->ld_x + at) * bytes);
        raw.part[i].low = raw.part[i].high = make_chunk(0, 0, 0, 0);
        if ((int)row < tile->rows.count && at < (uint32_t)p->k) {
            raw.part[i].low = chunks[0];
            if (dtype == GPU_F32)
                raw.part[i].high = chunks[1];
        }
    }
    return raw;
}

KB_FN void share_panel(int dtype, raw16 raw, KB_LOCAL gemv_shared *shared) {
    float x[16];
    unpack16(dtype, raw, x);
    KB_UNROLL
    for (int i = 0; i < 16; i += 4)
        shared->x[i / 4 % 2][thread_id() + i / 8 * GPU_GROUP] =
            make_chunk(f32_bits(x[i]), f32_bits(x[i + 1]), f32_bits(x[i + 2]), f32_bits(x[i + 3]));
}

/* The step that starts at `k`. It replaces its `words` with those of a later step. */
KB_FN void multiply_step(const matmul_params *p, int batch, const gemv_tile *tile, uint32_t k,
                         KB_LOCAL const gemv_shared *shared, uint64_t *words, float *sums) {
    const int columns = GEMV_COLUMNS(batch);
    const uint32_t spans = GEMV_SCALES / GEMV_WIDTH(batch);
    const uint32_t first = gemv_part() * columns * (spans + 1);
    const uint32_t span = ((k + 8 * gemv_lane()) >> p->span_shift) % spans;
    KB_LOCAL const float *scales = shared->scales + first + span;
    float w[GEMV_MOST_COLUMNS][8];
    KB_UNROLL
    for (int c = 0; c < columns; c++) {
        block_scale scale = {scales[c * (spans + 1)], INT4_ZERO};
        if (tile->packing == PACKED_NIBBLES)
            scale.zero_point = tile->zero_points[first + span + c * (spans + 1)];
        if (tile->packing == FLAT_NIBBLES)
            look_up_nibbles(&p->weight, shared->values, (uint32_t)words[c], scale.scale, w[c]);
        else
            decode_packed(&p->weight, shared->values, tile->packing == PACKED_BYTES,
                          (uint32_t)words[c], (uint32_t)(words[c] >> 32), scale, w[c]);
    }
    load_codes(p, batch, tile, k + GEMV_AHEAD(batch) * GEMV_STEP, words);
    const uint32_t run = k % GEMV_PANEL_K(batch) / 8 + gemv_lane();
    KB_UNROLL
    for (int i = 0; i < 2 * batch; i++) {
        const int side = i / batch;
        const int r = i % batch;
        const u32x4 x = shared->x[side][r * (GEMV_PANEL_RUNS / batch) + run];
        KB_UNROLL
        for (int j = 0; j < 4 * columns; j++) {
            float *sum = &sums[r * columns + j % columns];
            *sum = f32_fma(f32_from_bits(chunk_word(x, j / columns)),
                           w[j % columns][4 * side + j / columns], *sum);
        }
    }
}

/* Adds up the lanes through shared memory, which takes fewer instructions than shuffles would. */
KB_FN void store_sums(const matmul_params *p, int batch, const gemv_tile *tile,
                      KB_LOCAL gemv_shared *shared, const float *sums) {
    const int columns = GEMV_COLUMNS(batch);
    const int at_once = batch * columns < GEMV_SUMS_AT_ONCE ? batch * columns : GEMV_SUMS_AT_ONCE;
    const uint32_t place = thread_id() % at_once;
    const uint32_t part = thread_id() / at_once;
    const uint32_t column = part * columns + place % columns;
    KB_UNROLL
    for (int first = 0; first < batch * columns; first += at_once) {
        group_barrier();
        KB_UNROLL
        for (int i = 0; i < at_once; i++)
            shared->sums[i][thread_id()] = sums[first + i];
        group_barrier();
        const int r = (first + (int)place) / columns;
        if (part >= GEMV_PARTS || r >= tile->rows.count || column < tile->skipped)
            continue;
        KB_LOCAL const float *lanes = &shared->sums[place][part / 2 * 2 * GEMV_LANES + part % 2];
        float sum = 0.0F;
        KB_UNROLL_8
        for (int lane = 0; lane < GEMV_LANES; lane++)
            sum += lanes[2 * lane];
        store_output(p, tile->rows.group, tile->rows.first + r, tile->column + column, sum);
    }
}

KB_FN void multiply_columns(const matmul_params *p, int dtype, int batch, const gemv_tile *tile,
                            KB_LOCAL gemv_shared *shared) {
    const uint32_t length = (uint32_t)p->k;
    float sums[GEMV_MOST_BATCH * GEMV_MOST_COLUMNS];
    KB_UNROLL
    for (int i = 0; i < batch * GEMV_COLUMNS(batch); i++)
        sums[i] = 0.0F;
    uint64_t words[GEMV_MOST_AHEAD][GEMV_MOST_COLUMNS];
    KB_UNROLL
    for (int i = 0; i < GEMV_AHEAD(batch); i++)
        load_codes(p, batch, tile, i * GEMV_STEP, words[i]);
    raw16 panel = load_panel(p, dtype, batch, tile, 0);
    KB_NO_UNROLL
    for (uint32_t k = 0; k < length; k += GEMV_AHEAD(batch) * GEMV_STEP) {
        const bool starts_panel = k % GEMV_PANEL_K(batch) == 0;
        const bool starts_slab = (k & (GEMV_SLAB_K(p, batch) - 1)) == 0;
        if (starts_panel || starts_slab) {
            group_barrier();
            if (starts_slab)
                share_scales(p, batch, tile, k, shared);
            if (starts_panel) {
                share_panel(dtype, panel, shared);
                panel = load_panel(p, dtype, batch, tile, k + GEMV_PANEL_K(batch));
            }
            group_barrier();
        }
        KB_UNROLL
        for (int i = 0; i < GEMV_AHEAD(batch); i++)
            if (i == 0 || k + i * GEMV_STEP < length)
                multiply_step(p, batch, tile, k + i * GEMV_STEP, shared, words[i], sums);
    }
    store_sums(p, batch, tile, shared, sums);
}

KB_FN void gemv4(const matmul_params *p, int dtype, int batch, int packing,
                 KB_LOCAL gemv_shared *shared, KB_LOCAL uint8_t *zero_points) {
    share_code_values(&p->weight, shared->values);
    wait_for_inputs();
    /* The planner keeps the tiles within 32 bits, whose division is far shorter. */
    const uint32_t width = GEMV_WIDTH(batch);
    const uint32_t slots = (uint32_t)ROW_TILE_SLOTS(p, batch);
    const uint32_t tiles = slots * (uint32_t)divide_up(p->width, width);
    for (uint32_t number = group_id(); number < tiles; number += group_count()) {
        gemv_tile tile;
        tile.packing = packing;
        tile.zero_points = zero_points;
        tile.rows = find_row_tile(p, number % slots, batch);
        const int64_t column = (int64_t)(number / slots) * width;
        tile.column = min_i64(column, p->width - width);
        tile.skipped = (uint32_t)(column - tile.column);
        tile.index = (tile.rows.group * p->width + tile.column) * p->k;
        if (tile.rows.count)
            multiply_columns(p, dtype, batch, &tile, shared);
    }
}

#define GEMV_KERNEL(name, dtype, batch, resident)                                                  \
    KB_ROOMY_KERNEL(name, matmul_params, resident) {                                               \
        KB_SHARED gemv_shared shared;                                                              \
        gemv4(KB_PARAMS, dtype, batch, FLAT_NIBBLES, &shared, 0);                                  \
    }
/* These take any dtype, which costs little outside the inner loop and keeps the build short. */
#define GEMV_PACKED_KERNEL(name, packing, batch, resident)                                         \
    KB_ROOMY_KERNEL(name, matmul_params, resident) {                                               \
        KB_SHARED gemv_shared shared;                                                              \
        KB_SHARED uint8_t zero_points[(packing) == PACKED_NIBBLES ? GEMV_SCALE_SLOTS : 1];         \
        gemv4(KB_PARAMS, p.dtype, batch, packing, &shared, zero_points);                           \
    }
#define GEMV_KERNELS(batch, resident)                                                              \
    GEMV_PACKED_KERNEL(gemv4_m##batch##_packed4, PACKED_NIBBLES, batch, resident)                  \
    GEMV_PACKED_KERNEL(gemv4_m##batch##_packed8, PACKED_BYTES, batch, resident)                    \
    GEMV_KERNEL(gemv4_m##batch##_f32, GPU_F32, batch, resident)                                    \
    GEMV_KERNEL(gemv4_m##batch##_f16, GPU_F16, batch, resident)                                    \
    GEMV_KERNEL(gemv4_m##batch##_bf16, GPU_BF16, batch, resident)
GEMV_KERNELS(1, 4)
GEMV_KERNELS(4, 3)
GEMV_KERNELS(8, 2)
GEMV_KERNELS(16, 2)

#endif
