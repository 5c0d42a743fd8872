/* Products in f32 and int16 arithmetic, and the transposition that feeds the tiles. */
#include "backends/cpu/kernels/portable.h"
#include "backends/cpu/vector/multiply.h"
#include "backends/cpu/vector/vector.h"

static void transpose(void *dst, int64_t dst_stride, const void *src, int64_t src_stride,
                      int64_t rows, int64_t columns) {
    if (rows < LANES || columns < LANES) {
        portable_transpose(dst, dst_stride, src, src_stride, rows, columns);
        return;
    }
    /* The last square in each direction overlaps the one before it. */
    for (int64_t down = 0; down < rows; down += LANES) {
        for (int64_t across = 0; across < columns; across += LANES) {
            const int64_t row = min64(down, rows - LANES);
            const int64_t column = min64(across, columns - LANES);
            vf square[LANES];
            UNROLLED_FOR (int64_t i = 0; i < LANES; i++)
                square[i] = v_load(src, KBIT_F32, (row + i) * src_stride + column);
            v_transpose(square);
            UNROLLED_FOR (int64_t i = 0; i < LANES; i++)
                v_store(dst, KBIT_F32, (column + i) * dst_stride + row, square[i]);
        }
    }
}

static void multiply_f32(const cpu_tile *tile) {
    multiply_tile(tile, product_of_f32, NULL);
}

static void multiply_i16(const cpu_tile *tile) {
    multiply_tile(tile, NULL, product_of_i16);
}

static void arrange(void *arranged, const float *x) {
    arrange_f32(arranged, x, v_step_order);
}

static void dot4(const cpu_dot4 *dot) {
    multiply_dot4(dot, v_table(dot->values),
                  (dot4_style){.parts = CODES_PER_LANE,
                               .decode = v_decode_step,
                               .product = product_of_f32,
                               .order_for_halves = v_step_halves()});
}

CPU_INLINE vu product_of_int8(vu sums, const int8_t *w, const int8_t *x) {
    return product_of_i16(sums, v_load_pairs(w), v_load_pairs(x));
}

static void dot_int8(int32_t *sums, int64_t sums_stride, const int8_t *x, int64_t x_stride,
                     int x_rows, const int8_t *w, int64_t count) {
    WITH_DOT_ROWS(x_rows, dot_int8_rows(product_of_int8, VECTOR_BYTES / 2, sums, sums_stride, x,
                                        x_stride, ROWS, w, count))
}

void TIERED(cpu_fill_product)(cpu_kernels *kernels) {
    kernels->values.transpose = transpose;
    kernels->product.tile_f32 = tile_kernel(CPU_TIER_NAME "-tiles", WORD_F32, multiply_f32);
    kernels->product.tile_bf16 = kernels->product.tile_f32;
    kernels->product.tile_int8 = tile_kernel(CPU_TIER_NAME "-tiles", WORD_I16, multiply_i16);
    kernels->product.dot4_f32 =
        dot4_kernel(CPU_TIER_NAME "-dots", DOT4_MAX_ROWS, CODES_PER_LANE, arrange, dot4);
    kernels->product.dot4_f32.order_for_halves = v_step_halves();
    kernels->product.dot_int8 = (cpu_dot_int8_kernel){CPU_TIER_NAME "-dots", dot_int8};
}
