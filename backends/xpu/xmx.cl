/* Products on the XMX matrix engines, built once for sub-groups of 8 and once for 16.
 *
 * One dpas multiplies 8 rows of 32 bytes, spread over the lanes, by 32 bytes that each lane holds
 * for its own column. So in either form a thread owns one column of a 64 x 128 tile and half of its
 * rows. A group stages 64 bytes of K in shared memory, with the weights decoded, in the order
 * that lets a lane fetch each operand whole. Any shape and alignment works. */
#include "backends/gpu/kernels/groups.h"
#include "backends/gpu/kernels/int8_product.h"
#include "backends/gpu/kernels/packed.h"
#include "backends/xpu/dpas.h"
#include "backends/xpu/xmx.h"

#define SLICE_CHUNKS 4 /* of 16 bytes */
#define SLICE_STEPS 2  /* of one dpas */
#define THREAD_BLOCKS (XMX_TILE_ROWS * XMX_TILE_COLUMNS / GPU_GROUP / DPAS_ROWS)
#define WEIGHT_PASSES (XMX_TILE_COLUMNS * SLICE_CHUNKS / GPU_GROUP)

typedef struct {
    dpas_rows x[XMX_TILE_ROWS / DPAS_ROWS][SLICE_STEPS][KB_SUB_GROUP];
    u32x4 w[SLICE_CHUNKS][XMX_TILE_COLUMNS];
    float values[16];
} xmx_shared;

/* A thread stages chunk `staged_chunk` of row `staged_row` of x, and of one weight row a pass. */
KB_FN uint32_t staged_row(int pass) {
    return thread_id() / SLICE_CHUNKS + pass * (GPU_GROUP / SLICE_CHUNKS);
}

KB_FN uint32_t staged_chunk(void) {
    return thread_id() % SLICE_CHUNKS;
}

KB_FN uint32_t own_column(void) {
    return thread_id() % XMX_TILE_COLUMNS;
}

KB_FN uint32_t first_own_block(void) {
    return thread_id() / XMX_TILE_COLUMNS * THREAD_BLOCKS;
}

KB_FN void stage_x(KB_LOCAL xmx_shared *shared, u32x4 chunk) {
    enum { PIECES = sizeof(u32x4) / sizeof(dpas_piece), PER_WORD = PIECES / 4 };
    const uint32_t row = staged_row(0);
    KB_LOCAL dpas_piece *lanes =
        (KB_LOCAL dpas_piece *)&shared
            ->x[row / DPAS_ROWS][staged_chunk() / 2][staged_chunk() % 2 * PIECES];
    KB_UNROLL
    for (int i = 0; i < PIECES; i++)
        lanes[i * DPAS_ROWS + row % DPAS_ROWS] =
            (dpas_piece)(chunk_word(chunk, i / PER_WORD) >> (16 * (i % PER_WORD)));
}

KB_FN int8 column_operand(KB_LOCAL const xmx_shared *shared, int step) {
    return as_int8(
        (uint8)(shared->w[2 * step][own_column()], shared->w[2 * step + 1][own_column()]));
}

KB_FN dpas_rows rows_operand(KB_LOCAL const xmx_shared *shared, int block, int step) {
    return shared->x[first_own_block() + block][step][thread_id() % KB_SUB_GROUP];
}

/* Eight decoded values of one stored row of the weights. */
KB_FN u32x4 decode_chunk(const matmul_params *p, int dtype, bool packed,
                         KB_LOCAL const float *values, int64_t group, int64_t column, int64_t k,
                         int pass) {
    enum { ROW_CHUNKS = XMX_TILE_COLUMNS / 8 };
    const uint32_t piece = thread_id() + pass * GPU_GROUP;
    const int64_t rows = p->transposed ? p->k : p->width;
    const int64_t row = p->transposed ? k + piece / ROW_CHUNKS : column + staged_row(pass);
    const int64_t at = p->transposed ? column + piece % ROW_CHUNKS * 8 : k + staged_chunk() * 8;
    const int valid = row < rows ? valid_part((p->transposed ? p->width : p->k) - at, 8) : 0;
    float w[8];
    decode_run(&p->weight, values, packed, weight_offset(&p->weight), p->ld_w, group * rows + row,
               at, valid, w);
    return make_chunk(narrow_pair(dtype, w[0], w[1]), narrow_pair(dtype, w[2], w[3]),
                      narrow_pair(dtype, w[4], w[5]), narrow_pair(dtype, w[6], w[7]));
}

KB_FN void stage_decoded(KB_LOCAL xmx_shared *shared, bool transposed, int pass, u32x4 chunk) {
    enum { ROW_CHUNKS = XMX_TILE_COLUMNS / 8 };
    if (!transposed) {
        shared->w[staged_chunk()][staged_row(pass)] = chunk;
        return;
    }
    const uint32_t piece = thread_id() + pass * GPU_GROUP;
    const uint32_t k = piece / ROW_CHUNKS;
    KB_LOCAL uint16_t *columns = (KB_LOCAL uint16_t *)&shared->w[k / 8][piece % ROW_CHUNKS * 8];
    KB_UNROLL
    for (int i = 0; i < 8; i++)
        columns[8 * i + k % 8] = (uint16_t)(chunk_word(chunk, i / 2) >> (16 * (i % 2)));
}

KB_FN void multiply4(const matmul_params *p, int dtype, bool packed, KB_LOCAL xmx_shared *shared,
                     row_tile rows, int64_t column) {
    float8 sums[THREAD_BLOCKS];
    KB_UNROLL
    for (int block = 0; block < THREAD_BLOCKS; block++)
        sums[block] = 0.0F;
    for (int64_t k = 0; k < p->k; k += 8 * SLICE_CHUNKS) {
        const int64_t at = k + 8 * staged_chunk();
        const int valid = (int)staged_row(0) < rows.count ? valid_part(p->k - at, 8) : 0;
        const raw8 x = load_raw8(dtype, p->x, (rows.first + staged_row(0)) * p->ld_x + at, valid);
        group_barrier();
        stage_x(shared, x.low);
        KB_NO_UNROLL
        for (int pass = 0; pass < WEIGHT_PASSES; pass++)
            stage_decoded(
                shared, p->transposed, pass,
                decode_chunk(p, dtype, packed, shared->values, rows.group, column, k, pass));
        group_barrier();
        KB_UNROLL
        for (int step = 0; step < SLICE_STEPS; step++) {
            const int8 w = column_operand(shared, step);
            KB_UNROLL
            for (int block = 0; block < THREAD_BLOCKS; block++) {
                const dpas_rows a = rows_operand(shared, block, step);
                sums[block] = dtype == GPU_F16
                                  ? intel_sub_group_f16_f16_matrix_mad_k16(a, w, sums[block])
                                  : intel_sub_group_bf16_bf16_matrix_mad_k16(a, w, sums[block]);
            }
        }
    }
    column += own_column();
    if (column >= p->width)
        return;
    const float bias = p->bias ? load_value(dtype, p->bias, rows.group * p->width + column) : 0.0F;
    KB_UNROLL
    for (int i = 0; i < THREAD_BLOCKS * DPAS_ROWS; i++) {
        const int row = (int)first_own_block() * DPAS_ROWS + i;
        if (row < rows.count)
            store_value(dtype, p->y, (rows.first + row) * p->ld_y + column,
                        sums[i / DPAS_ROWS][i % DPAS_ROWS] + bias);
    }
}

KB_FN void xmx4(const matmul_params *p, int dtype, bool packed, KB_LOCAL xmx_shared *shared) {
    share_code_values(&p->weight, shared->values);
    const int64_t slots = ROW_TILE_SLOTS(p, XMX_TILE_ROWS);
    for (int64_t tile = group_id(); tile < slots * divide_up(p->width, XMX_TILE_COLUMNS);
         tile += group_count()) {
        const row_tile rows = find_row_tile(p, tile % slots, XMX_TILE_ROWS);
        if (rows.count)
            multiply4(p, dtype, packed, shared, rows, tile / slots * XMX_TILE_COLUMNS);
    }
}

#define XMX4_KERNEL(name, dtype, packed)                                                           \
    KB_KERNEL(name, matmul_params, 1) {                                                            \
        __local xmx_shared shared;                                                                 \
        xmx4(&p, dtype, packed, &shared);                                                          \
    }
XMX4_KERNEL(xmx4_f16, GPU_F16, false)
XMX4_KERNEL(xmx4_bf16, GPU_BF16, false)
XMX4_KERNEL(xmx4_packed_f16, GPU_F16, true)
XMX4_KERNEL(xmx4_packed_bf16, GPU_BF16, true)

KB_FN u32x4 load_codes(KB_GLOBAL const int8_t *codes, int64_t ld, int64_t row, int64_t rows,
                       int64_t at, int64_t k_end) {
    const int valid = row < rows ? valid_part(k_end - at, 16) : 0;
    return load_chunk((KB_GLOBAL const uint8_t *)codes + row * ld + at, valid);
}

KB_FN void multiply_int8(const int8_product_params *p, KB_LOCAL xmx_shared *shared, int64_t row,
                         int64_t column) {
    int8 sums[THREAD_BLOCKS];
    KB_UNROLL
    for (int block = 0; block < THREAD_BLOCKS; block++)
        sums[block] = 0;
    for (int64_t k = 0; k < p->k; k += 16 * SLICE_CHUNKS) {
        const int64_t at = k + 16 * staged_chunk();
        const u32x4 x = load_codes(p->x_codes, p->ld_codes, row + staged_row(0), p->m, at, p->k);
        group_barrier();
        stage_x(shared, x);
        KB_UNROLL
        for (int pass = 0; pass < WEIGHT_PASSES; pass++)
            shared->w[staged_chunk()][staged_row(pass)] =
                load_codes(p->w, p->ld_w, column + staged_row(pass), p->n, at, p->k);
        group_barrier();
        KB_UNROLL
        for (int step = 0; step < SLICE_STEPS; step++) {
            const int8 w = column_operand(shared, step);
            KB_UNROLL
            for (int block = 0; block < THREAD_BLOCKS; block++)
                sums[block] = intel_sub_group_i8_i8_matrix_mad_k32(
                    rows_operand(shared, block, step), w, sums[block]);
        }
    }
    row += first_own_block() * DPAS_ROWS;
    column += own_column();
    KB_UNROLL
    for (int block = 0; block < THREAD_BLOCKS; block++) {
        /* Rotating the sums keeps this loop rolled and them in registers. */
        KB_NO_UNROLL
        for (int i = 0; i < DPAS_ROWS; i++, row++, sums[block] = sums[block].s12345670)
            if (row < p->m && column < p->n)
                store_int8_sum(p, row, column, sums[block].s0);
    }
}

KB_KERNEL(xmx_int8, int8_product_params, 1) {
    __local xmx_shared shared;
    const int64_t slots = divide_up(p.m, XMX_TILE_ROWS);
    for (int64_t tile = group_id(); tile < slots * divide_up(p.n, XMX_TILE_COLUMNS);
         tile += group_count())
        multiply_int8(&p, &shared, tile % slots * XMX_TILE_ROWS, tile / slots * XMX_TILE_COLUMNS);
}
