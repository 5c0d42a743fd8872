/* The strip kernel, whose vectors lie along the columns of the result. */
#include CPU_VECTOR_HEADER
#include "backends/cpu/vector/vector.h"

enum {
    MOST_VECTORS = STRIP_UNIT / MAX_LANES,
    /* AVX2 has half as many registers as the others. */
    SUMS = LANES == 8 ? 8 : 16,
    MAX_ROWS = 4 * LANES,
};

CPU_INLINE void multiply_rows(int x_rows, cpu_strip strip) {
    const int64_t vectors = min64(MOST_VECTORS, SUMS / (x_rows > 2 ? DOT_ROWS : x_rows));
    for (int64_t column = 0; column < strip.columns; column += vectors * LANES) {
        vf sums[DOT_ROWS][MOST_VECTORS];
        UNROLLED_FOR (int64_t row = 0; row < x_rows; row++) {
            UNROLLED_FOR (int64_t v = 0; v < vectors; v++)
                sums[row][v] =
                    v_load(strip.sums, KBIT_F32, row * strip.sums_stride + column + v * LANES);
        }
        for (int64_t term = 0; term < strip.terms; term++) {
            vf weights[MOST_VECTORS];
            UNROLLED_FOR (int64_t v = 0; v < vectors; v++)
                weights[v] =
                    v_load(strip.weights, KBIT_F32, term * PANEL_STRIDE + column + v * LANES);
            UNROLLED_FOR (int64_t row = 0; row < x_rows; row++) {
                const vf x = (vf)v_splat(f32_bits(strip.x[row * PANEL_STRIDE + term]));
                UNROLLED_FOR (int64_t v = 0; v < vectors; v++)
                    sums[row][v] = v_fma(weights[v], x, sums[row][v]);
            }
        }
        UNROLLED_FOR (int64_t row = 0; row < x_rows; row++) {
            UNROLLED_FOR (int64_t v = 0; v < vectors; v++)
                v_store(strip.sums, KBIT_F32, row * strip.sums_stride + column + v * LANES,
                        sums[row][v]);
        }
    }
}

static void multiply(const cpu_strip *strip) {
    WITH_DOT_ROWS(strip->x_rows, multiply_rows(ROWS, *strip))
}

void TIERED(cpu_fill_strips)(cpu_kernels *kernels) {
    kernels->product.strip =
        (cpu_strip_kernel){CPU_TIER_NAME "-strips", MAX_ROWS, MAX_ROWS, multiply};
}
