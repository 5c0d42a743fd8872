/* Products on the matrix units: WMMA on RDNA 3 and 4, MFMA on CDNA.
 *
 * A group makes one tile of the result. It stages a slice of both operands in shared memory, a row
 * per row of x and per column of the result, and has the next slice's loads in flight while it
 * multiplies. Low-bit weights are decoded on the way in, a chunk per thread, so once per tile; the
 * backward product transposes them there. The waves stand in two rows, and the sums leave through
 * shared memory so that neighbouring threads store neighbouring values. */
#ifndef KBIT_HIP_MATRIX_H
#define KBIT_HIP_MATRIX_H

#include "backends/gpu/kernels/groups.h"
#include "backends/gpu/kernels/int8_product.h"
#include "backends/gpu/kernels/packed.h"
#include "backends/hip/kernels/isa.h"

#define WAVE_ROWS 2
#define WAVE_COLUMNS (WAVES / WAVE_ROWS)

/* A slice is as deep as one chunk of codes per thread makes it. One more chunk per row of shared
 * memory spreads the rows over the banks. */
#define SLICE_CHUNKS(columns) (GPU_GROUP * CHUNK_CODES / 8 / (columns))
#define STAGE_CHUNKS(rows, columns) (((rows) + (columns)) * (SLICE_CHUNKS(columns) + 1))

#define MOST_THREAD_CHUNKS 4 /* of one operand's slice */
#define MOST_BLOCKS_DOWN (TALL_TILE_ROWS / WAVE_ROWS / 16)
#define MOST_BLOCKS_ACROSS (TALL_TILE_COLUMNS / WAVE_COLUMNS / 16)

/* Everything but `stage` is a constant in each kernel. */
typedef struct {
    int type;
    uint32_t rows, columns, slice_chunks;
    uint32_t blocks_down, blocks_across; /* of 16 x 16 sums, in one wave */
    KB_LOCAL u32x4 *stage;
} matrix_tile;

typedef matrix_sums wave_sums[MOST_BLOCKS_DOWN][MOST_BLOCKS_ACROSS];

KB_FN void start_tile(matrix_tile *tile, int type, uint32_t rows, uint32_t columns,
                      KB_LOCAL u32x4 *stage, wave_sums sums) {
    tile->type = type;
    tile->rows = rows;
    tile->columns = columns;
    tile->slice_chunks = SLICE_CHUNKS(columns);
    tile->blocks_down = rows / WAVE_ROWS / 16;
    tile->blocks_across = columns / WAVE_COLUMNS / 16;
    tile->stage = stage;
    KB_UNROLL
    for (int i = 0; i < MOST_BLOCKS_DOWN * MOST_BLOCKS_ACROSS; i++)
        sums[i / MOST_BLOCKS_ACROSS][i % MOST_BLOCKS_ACROSS] = 0.0F;
}

/* The rows of x come first, then those of the weights. */
KB_FN KB_LOCAL u32x4 *staged_row(const matrix_tile *tile, uint32_t row) {
    return tile->stage + row * (tile->slice_chunks + 1);
}

/* The rows of an operand that a tile covers; sizes are in bytes. */
typedef struct {
    KB_GLOBAL const uint8_t *first;
    int64_t pitch;
    uint32_t length;
    uint32_t count, wanted; /* rows past `count` read as zero */
} dense_rows;

KB_FN void fetch_dense(const matrix_tile *tile, dense_rows from, uint32_t slice, u32x4 *chunks) {
    const uint32_t at =
        (slice * tile->slice_chunks + thread_id() % tile->slice_chunks) * CHUNK_BYTES;
    KB_UNROLL
    for (uint32_t i = 0; i < from.wanted * tile->slice_chunks / GPU_GROUP; i++) {
        const uint32_t row = (i * GPU_GROUP + thread_id()) / tile->slice_chunks;
        chunks[i] = make_chunk(0, 0, 0, 0);
        if (row < from.count && at < from.length)
            chunks[i] = *(KB_GLOBAL const u32x4 *)(from.first + row * from.pitch + at);
    }
}

KB_FN void stage_dense(const matrix_tile *tile, uint32_t first_row, uint32_t rows,
                       const u32x4 *chunks) {
    KB_UNROLL
    for (uint32_t i = 0; i < rows * tile->slice_chunks / GPU_GROUP; i++) {
        const uint32_t row = (i * GPU_GROUP + thread_id()) / tile->slice_chunks;
        staged_row(tile, first_row + row)[thread_id() % tile->slice_chunks] = chunks[i];
    }
}

KB_FN uint32_t slice_count(const matrix_tile *tile, dense_rows x) {
    return (uint32_t)divide_up(x.length, tile->slice_chunks * CHUNK_BYTES);
}

/* Blocks alternate between the two rows of waves, so each 32 rows of the tile finish together. */
KB_FN uint32_t block_row(uint32_t down) {
    return (down * WAVE_ROWS + wave_id() / WAVE_COLUMNS) * 16;
}

KB_FN uint32_t block_column(const matrix_tile *tile, uint32_t across) {
    return (wave_id() % WAVE_COLUMNS * tile->blocks_across + across) * 16;
}

KB_FN void multiply_staged(const matrix_tile *tile, wave_sums sums) {
    const uint32_t own_row = lane_id() % 16;
    KB_UNROLL
    for (uint32_t at = 0; at < tile->slice_chunks; at += MATRIX_STEP_BYTES / CHUNK_BYTES) {
        matrix_operand w[MOST_BLOCKS_ACROSS];
        KB_UNROLL
        for (uint32_t j = 0; j < tile->blocks_across; j++)
            w[j] =
                load_operand(staged_row(tile, tile->rows + block_column(tile, j) + own_row) + at);
        KB_UNROLL
        for (uint32_t i = 0; i < tile->blocks_down; i++) {
            const matrix_operand x = load_operand(staged_row(tile, block_row(i) + own_row) + at);
            KB_UNROLL
            for (uint32_t j = 0; j < tile->blocks_across; j++)
                sums[i][j] = matrix_multiply(tile->type, x, w[j], sums[i][j]);
        }
    }
}

#define BAND_ROWS (WAVE_ROWS * 16)

/* Puts the bits of the sums of one band of rows in shared memory, row after row. */
KB_FN KB_LOCAL const uint32_t *share_band(const matrix_tile *tile, wave_sums sums, uint32_t band) {
    KB_LOCAL uint32_t *shared = (KB_LOCAL uint32_t *)tile->stage;
    group_barrier();
    KB_UNROLL
    for (uint32_t j = 0; j < tile->blocks_across; j++) {
        KB_UNROLL
        for (uint32_t i = 0; i < MATRIX_LANE_SUMS; i++)
            shared[(block_row(0) + MATRIX_SUM_ROW(lane_id(), i)) * tile->columns +
                   block_column(tile, j) + lane_id() % 16] = f32_bits(sums[band][j][i]);
    }
    group_barrier();
    return shared;
}

/* Runs `store` with `row`, `column` and `bits` for each sum inside `height` x `width`. */
#define FOR_EACH_SUM(tile, sums, height, width, store)                                             \
    KB_UNROLL                                                                                      \
    for (uint32_t band = 0; band < (tile).blocks_down; band++) {                                   \
        KB_LOCAL const uint32_t *shared = share_band(&(tile), sums, band);                         \
        const uint32_t column = thread_id() % (tile).columns;                                      \
        KB_NO_UNROLL                                                                               \
        for (uint32_t i = thread_id(); i < BAND_ROWS * (tile).columns; i += GPU_GROUP) {           \
            const uint32_t row = band * BAND_ROWS + i / (tile).columns;                            \
            const uint32_t bits = shared[i];                                                       \
            if (row < (height) && column < (width))                                                \
                store;                                                                             \
        }                                                                                          \
    }

/* A thread's chunk of codes runs along a stored row: K, or the columns if transposed. */
typedef struct {
    uint32_t column, k;    /* of its first weight, within the slice */
    bool packed;           /* a constant in each kernel */
    u32x4 codes[2];        /* 4-bit ones fill the first */
    block_scale scales[2]; /* of its halves; a flat chunk has only the first */
} weight_chunk;

KB_FN weight_chunk place_chunk(const matmul_params *p, bool packed, const matrix_tile *tile) {
    const uint32_t slice_k = tile->slice_chunks * 8;
    const uint32_t per_column = slice_k / CHUNK_CODES;
    weight_chunk chunk;
    chunk.packed = packed;
    chunk.column = p->transposed ? thread_id() / slice_k * CHUNK_CODES : thread_id() / per_column;
    chunk.k = p->transposed ? thread_id() % slice_k : thread_id() % per_column * CHUNK_CODES;
    return chunk;
}

KB_FN void fetch_weights(const matmul_params *p, float offset, int64_t group, int64_t first_column,
                         uint32_t first_k, weight_chunk *chunk) {
    const int64_t column = first_column + chunk->column;
    const int64_t k = first_k + chunk->k;
    const block_scale none = {0.0F, INT4_ZERO};
    chunk->codes[0] = chunk->codes[1] = make_chunk(0, 0, 0, 0);
    chunk->scales[0] = chunk->scales[1] = none;
    if (column >= p->width || k >= p->k)
        return;
    const weight_params *weight = &p->weight;
    const int64_t row = p->transposed ? group * p->k + k : group * p->width + column;
    const int64_t at = p->transposed ? column : k;
    const int64_t index = row * p->ld_w + at;
    const bool bytes = chunk->packed && has_byte_codes(weight);
    KB_GLOBAL const u32x4 *codes = (KB_GLOBAL const u32x4 *)(weight->codes + (index >> !bytes));
    chunk->codes[0] = codes[0];
    if (bytes)
        chunk->codes[1] = codes[1];
    if (!chunk->packed) {
        chunk->scales[0].scale = weight_scale(weight, offset, index >> weight->block_shift);
        return;
    }
    const int64_t rows[2] = {row, row};
    const uint32_t blocks[2] = {block_of_run(weight, (uint32_t)at),
                                block_of_run(weight, (uint32_t)at + CHUNK_CODES / 2)};
    load_block_scales(weight, 2, rows, blocks, chunk->scales);
}

/* Eight of the chunk's weights. */
KB_FN void decode_chunk_run(const weight_params *weight, KB_LOCAL const float *values,
                            const weight_chunk *chunk, int run, float *out) {
    const uint32_t nibbles = chunk_word(chunk->codes[0], run);
    const u32x4 bytes = chunk->codes[run / 2];
    if (!chunk->packed)
        scale_nibbles(weight, values, nibbles, chunk->scales[0].scale, out);
    else if (has_byte_codes(weight))
        decode_packed(weight, values, true, chunk_word(bytes, run % 2 * 2),
                      chunk_word(bytes, run % 2 * 2 + 1), chunk->scales[run / 2], out);
    else
        decode_packed(weight, values, false, nibbles, 0, chunk->scales[run / 2], out);
}

KB_FN void stage_weights(const matmul_params *p, const matrix_tile *tile,
                         KB_LOCAL const float *values, const weight_chunk *chunk) {
    u32x4 decoded[4];
    KB_UNROLL
    for (int word = 0; word < 4; word++) {
        float w[8];
        decode_chunk_run(&p->weight, values, chunk, word, w);
        KB_UNROLL
        for (int i = 0; i < 4; i++)
            decoded[word][i] = narrow_pair(tile->type, w[2 * i], w[2 * i + 1]);
    }
    const uint32_t row = tile->rows + chunk->column;
    if (p->transposed) {
        KB_UNROLL
        for (int i = 0; i < CHUNK_CODES; i++)
            ((KB_LOCAL uint16_t *)staged_row(tile, row + i))[chunk->k] =
                (uint16_t)(decoded[i / 8][i / 2 % 4] >> (16 * (i % 2)));
    } else {
        KB_UNROLL
        for (int word = 0; word < 4; word++)
            staged_row(tile, row)[chunk->k / 8 + word] = decoded[word];
    }
}

KB_FN void matrix_product4(const matmul_params *p, int dtype, bool packed, uint32_t height,
                           uint32_t width, KB_LOCAL u32x4 *stage, KB_LOCAL float *values) {
    const uint32_t slots = (uint32_t)ROW_TILE_SLOTS(p, (int)height);
    const row_tile rows = find_row_tile(p, group_id() % slots, (int)height);
    const int64_t first_column = (int64_t)(group_id() / slots) * width;
    if (!rows.count)
        return;
    const dense_rows x = {(KB_GLOBAL const uint8_t *)p->x + 2 * rows.first * p->ld_x, 2 * p->ld_x,
                          2 * (uint32_t)p->k, (uint32_t)rows.count, height};
    const float offset = weight_offset(&p->weight);
    matrix_tile tile;
    wave_sums sums;
    start_tile(&tile, dtype, height, width, stage, sums);
    weight_chunk weights = place_chunk(p, packed, &tile);
    u32x4 inputs[MOST_THREAD_CHUNKS];
    fetch_weights(p, offset, rows.group, first_column, 0, &weights);
    fetch_dense(&tile, x, 0, inputs);
    share_code_values(&p->weight, values);
    for (uint32_t next = 1; next <= slice_count(&tile, x); next++) {
        stage_dense(&tile, 0, height, inputs);
        stage_weights(p, &tile, values, &weights);
        group_barrier();
        fetch_weights(p, offset, rows.group, first_column, next * tile.slice_chunks * 8, &weights);
        fetch_dense(&tile, x, next, inputs);
        multiply_staged(&tile, sums);
        group_barrier();
    }
    FOR_EACH_SUM(
        tile, sums, x.count, (uint32_t)valid_part(p->width - first_column, (int)width),
        store_output(p, rows.group, rows.first + row, first_column + column, f32_from_bits(bits)))
}

KB_FN dense_rows int8_rows(KB_GLOBAL const int8_t *codes, int64_t pitch, int64_t first, int64_t end,
                           uint32_t wanted, int64_t length) {
    const dense_rows rows = {(KB_GLOBAL const uint8_t *)codes + first * pitch, pitch,
                             (uint32_t)length, (uint32_t)valid_part(end - first, (int)wanted),
                             wanted};
    return rows;
}

KB_FN void matrix_product8(const int8_product_params *p, uint32_t height, uint32_t width,
                           KB_LOCAL u32x4 *stage) {
    const uint32_t slots = (uint32_t)divide_up(p->m, height);
    const int64_t first_row = (int64_t)(group_id() % slots) * height;
    const int64_t first_column = (int64_t)(group_id() / slots) * width;
    const dense_rows x = int8_rows(p->x_codes, p->ld_codes, first_row, p->m, height, p->k);
    const dense_rows w = int8_rows(p->w, p->ld_w, first_column, p->n, width, p->k);
    matrix_tile tile;
    wave_sums sums;
    start_tile(&tile, TYPE_INT8, height, width, stage, sums);
    u32x4 inputs[MOST_THREAD_CHUNKS];
    u32x4 weights[MOST_THREAD_CHUNKS];
    fetch_dense(&tile, x, 0, inputs);
    fetch_dense(&tile, w, 0, weights);
    for (uint32_t next = 1; next <= slice_count(&tile, x); next++) {
        stage_dense(&tile, 0, height, inputs);
        stage_dense(&tile, height, width, weights);
        group_barrier();
        fetch_dense(&tile, x, next, inputs);
        fetch_dense(&tile, w, next, weights);
        multiply_staged(&tile, sums);
        group_barrier();
    }
    FOR_EACH_SUM(tile, sums, x.count, w.count,
                 store_int8_sum(p, first_row + row, first_column + column, (int32_t)bits))
}

#define MATRIX_KERNEL4(name, dtype, packed, rows, columns)                                         \
    KB_KERNEL(name, matmul_params, 2) {                                                            \
        KB_SHARED u32x4 stage[STAGE_CHUNKS(rows, columns)];                                        \
        KB_SHARED float values[16];                                                                \
        matrix_product4(KB_PARAMS, dtype, packed, rows, columns, stage, values);                   \
    }
#define MATRIX_KERNELS(name, rows, columns)                                                        \
    MATRIX_KERNEL4(name##_packed_f16, GPU_F16, true, rows, columns)                                \
    MATRIX_KERNEL4(name##_packed_bf16, GPU_BF16, true, rows, columns)                              \
    MATRIX_KERNEL4(name##_f16, GPU_F16, false, rows, columns)                                      \
    MATRIX_KERNEL4(name##_bf16, GPU_BF16, false, rows, columns)                                    \
    KB_KERNEL(name##_int8, int8_product_params, 2) {                                               \
        KB_SHARED u32x4 stage[STAGE_CHUNKS(rows, columns)];                                        \
        matrix_product8(&p, rows, columns, stage);                                                 \
    }
MATRIX_KERNELS(matrix_short, SHORT_TILE_ROWS, SHORT_TILE_COLUMNS)
MATRIX_KERNELS(matrix_tall, TALL_TILE_ROWS, TALL_TILE_COLUMNS)

#endif
