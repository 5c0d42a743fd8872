/* Products in plain f32 arithmetic, for any shape, type and alignment.
 *
 * matmul_tile takes what the GEMV kernels leave: a group decodes 64 x 32 slices of both operands
 * into shared memory, and each thread keeps 4 x 4 sums. */
#include "backends/gpu/kernels/gather.h"
#include "backends/gpu/kernels/gemv4.h"
#include "backends/gpu/kernels/gemv4_ragged.h"
#include "backends/gpu/kernels/round_lines.h"

#define TILE_K 32
#define TILE_PITCH (MATMUL_TILE + 4)

typedef struct {
    float x[TILE_K][TILE_PITCH];
    float w[TILE_K][TILE_PITCH];
    float values[16];
} tile_shared;

/* This thread's eight weights of the slice that starts at k: a piece of one stored row. */
KB_FN void load_tile_weights(const matmul_params *p, bool packed, KB_LOCAL const float *values,
                             int64_t group, int64_t column, int64_t k, float *out) {
    const uint32_t thread = thread_id();
    const int64_t rows = p->transposed ? p->k : p->width;
    const int64_t length = p->transposed ? p->width : p->k;
    const int64_t row = p->transposed ? k + thread / 8 : column + thread / 4;
    const int64_t at = p->transposed ? column + thread % 8 * 8 : k + thread % 4 * 8;
    const int valid = row < rows ? valid_part(length - at, 8) : 0;
    if (!packed && p->is_dense)
        load8(p->dtype, p->dense, (group * rows + row) * p->ld_w + at, valid, out);
    else
        decode_run(&p->weight, values, packed, weight_offset(&p->weight), p->ld_w,
                   group * rows + row, at, valid, out);
}

KB_FN void multiply_slice(KB_LOCAL const tile_shared *shared, float *sums) {
    /* Summing each slice apart keeps the rounding error of long sums small. */
    float slice[16];
    KB_UNROLL
    for (int i = 0; i < 16; i++)
        slice[i] = 0.0F;
    KB_UNROLL_8
    for (int k = 0; k < TILE_K; k++) {
        const u32x4 x = *(KB_LOCAL const u32x4 *)&shared->x[k][thread_id() / 16 * 4];
        const u32x4 w = *(KB_LOCAL const u32x4 *)&shared->w[k][thread_id() % 16 * 4];
        KB_UNROLL
        for (int i = 0; i < 16; i++)
            slice[i] = f32_fma(f32_from_bits(chunk_word(x, i / 4)),
                               f32_from_bits(chunk_word(w, i % 4)), slice[i]);
    }
    KB_UNROLL
    for (int i = 0; i < 16; i++)
        sums[i] += slice[i];
}

KB_FN void add_old_outputs(const matmul_params *p, row_tile rows, int64_t column, float *sums) {
    const int64_t c = column + thread_id() % 16 * 4;
    KB_UNROLL
    for (int i = 0; i < 4; i++) {
        const int r = (int)(thread_id() / 16 * 4) + i;
        const int64_t row = rows.first + min_i64(r, rows.count - 1);
        KB_UNROLL
        for (int j = 0; j < 4; j++)
            sums[4 * i + j] +=
                load_value(p->dtype, p->y, row * p->ld_y + min_i64(c + j, p->width - 1));
    }
}

KB_FN void multiply_tile(const matmul_params *p, bool packed, KB_LOCAL tile_shared *shared,
                         row_tile rows, int64_t column) {
    const uint32_t thread = thread_id();
    float sums[16];
    KB_UNROLL
    for (int i = 0; i < 16; i++)
        sums[i] = 0.0F;
    for (int64_t k = 0; k < p->k; k += TILE_K) {
        const int64_t at = k + thread % 4 * 8;
        const int valid = (int)(thread / 4) < rows.count ? valid_part(p->k - at, 8) : 0;
        const raw8 raw = load_raw8(p->dtype, p->x, (rows.first + thread / 4) * p->ld_x + at, valid);
        float x[8];
        float w[8];
        load_tile_weights(p, packed, shared->values, rows.group, column, k, w);
        unpack8(p->dtype, raw, x);
        group_barrier();
        KB_UNROLL
        for (int i = 0; i < 8; i++) {
            shared->x[thread % 4 * 8 + i][thread / 4] = x[i];
            if (p->transposed)
                shared->w[thread / 8][thread % 8 * 8 + i] = w[i];
            else
                shared->w[thread % 4 * 8 + i][thread / 4] = w[i];
        }
        group_barrier();
        multiply_slice(shared, sums);
    }
    if (!packed && p->accumulates)
        add_old_outputs(p, rows, column, sums);
    KB_UNROLL
    for (int i = 0; i < 16; i++) {
        const int r = (int)(thread / 16 * 4) + i / 4;
        const int64_t c = column + thread % 16 * 4 + i % 4;
        if (r < rows.count && c < p->width)
            store_output(p, rows.group, rows.first + r, c, sums[i]);
    }
}

KB_FN void multiply_tiles(const matmul_params *p, bool packed, KB_LOCAL tile_shared *shared) {
    wait_for_inputs();
    const int64_t slots = ROW_TILE_SLOTS(p, MATMUL_TILE);
    const int64_t tiles = slots * divide_up(p->width, MATMUL_TILE);
    for (int64_t tile = group_id(); tile < tiles; tile += group_count()) {
        const row_tile rows = find_row_tile(p, tile % slots, MATMUL_TILE);
        if (rows.count)
            multiply_tile(p, packed, shared, rows, tile / slots * MATMUL_TILE);
    }
}

#define TILE_KERNEL(name, packed)                                                                  \
    KB_KERNEL(name, matmul_params, 2) {                                                            \
        KB_SHARED tile_shared shared;                                                              \
        share_code_values(&KB_PARAMS->weight, shared.values);                                      \
        multiply_tiles(&p, packed, &shared);                                                       \
    }
TILE_KERNEL(matmul_tile, false)
TILE_KERNEL(matmul_tile_packed, true)
