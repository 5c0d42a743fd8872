/* Dot kernels multiply codes as if they had no zero points. This takes those off afterwards. */
#include CPU_VECTOR_HEADER
#include "backends/cpu/vector/vector.h"

CPU_INLINE void subtract_from_rows(int x_rows, cpu_dot4 dot, const float *x_sums) {
    const int64_t count = dot.scale_stride;
    const vu inside = (vu)(v_lane_numbers() < (uint32_t)(count % LANES));
    for (int64_t row = 0; row < dot.rows; row++) {
        vf sums[DOT_ROWS] = {{0}};
        for (int64_t at = 0; at < count; at += LANES) {
            const vf offsets = v_load(dot.zeros, KBIT_F32, row * count + at) *
                               v_load(dot.scales, KBIT_F32, row * count + at);
            UNROLLED_FOR (int64_t i = 0; i < x_rows; i++) {
                const vf x = v_load(x_sums, KBIT_F32, i * count + at);
                /* Past the end are the next rows' values, which may be NaN. */
                if (__builtin_expect(at + LANES <= count, 1))
                    sums[i] = v_fma(offsets, x, sums[i]);
                else
                    sums[i] += (vf)((vu)(offsets * x) & inside);
            }
        }
        UNROLLED_FOR (int64_t i = 0; i < x_rows; i++)
            dot.sums[i * dot.sums_stride + row] -= v_sum(sums[i]);
    }
}

static void subtract_zeros(const cpu_dot4 *dot, const float *x_sums) {
    WITH_DOT_ROWS(dot->x_rows, subtract_from_rows(ROWS, *dot, x_sums))
}

void TIERED(cpu_fill_zero_points)(cpu_kernels *kernels) {
    kernels->product.subtract_zeros = subtract_zeros;
}
