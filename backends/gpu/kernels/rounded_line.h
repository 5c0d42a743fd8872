/* The scale of a line that is rounded to int8, for the portable and the tuned kernels. */
#ifndef KBIT_GPU_ROUNDED_LINE_H
#define KBIT_GPU_ROUNDED_LINE_H

#include "backends/gpu/kernels/access.h"

#define ROTATION_ENTRY 0.125F /* the size of each entry of the matrix, which is orthonormal */
#define LEAST_ABSMAX 0x1p-100F

/* What turns the rotated values into codes. `largest` is the bits of their largest magnitude. A NaN
 * stays in the absmax, which spoils the line's outputs whatever its codes are. */
KB_FN float factor_of_line(const rounding_params *p, int64_t line, uint32_t largest, bool stores) {
    const float absmax = f32_from_bits(max_u32(largest, f32_bits(LEAST_ABSMAX)));
    if (stores)
        p->absmax[line] = absmax;
    return INT8_RANGE / absmax;
}

KB_FN float factor_of_measured_line(const rounding_params *p, int64_t line, bool stores) {
    uint32_t largest = 0;
    /* No branch parts the loads, so they do not wait for each other. */
    KB_UNROLL
    for (uint32_t band = 0; band < ROUNDING_MOST_BANDS; band++)
        largest =
            max_u32(largest,
                    p->partials[min_u32(band, p->bands - 1) * (uint32_t)p->lines + (uint32_t)line]);
    return factor_of_line(p, line, largest, stores);
}

#endif
