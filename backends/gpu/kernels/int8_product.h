/* The last step of an int8 product, for the portable and the tuned kernels. The outlier part is
 * added before the weight row's scale, so that it needs only the weights' codes. */
#ifndef KBIT_GPU_INT8_PRODUCT_H
#define KBIT_GPU_INT8_PRODUCT_H

#include "backends/gpu/kernels/access.h"

KB_FN float int8_row_scaled(int32_t product, float x_absmax) {
    return (float)product * (x_absmax * INT8_INVERSE_RANGE);
}

typedef struct {
    float scale, bias;
} int8_column;

KB_FN int8_column int8_column_with(float w_absmax, float bias) {
    int8_column column;
    column.scale = w_absmax * INT8_INVERSE_RANGE;
    column.bias = bias;
    return column;
}

KB_FN int8_column int8_column_of(const int8_product_params *p, int64_t index) {
    const float w_absmax = p->w_absmax[index];
    return int8_column_with(w_absmax, p->bias ? load_value(p->dtype, p->bias, index) : 0.0F);
}

KB_FN float int8_output(int8_column column, float row_scaled) {
    return f32_fma(row_scaled, column.scale, column.bias);
}

KB_FN void store_int8_output(const int8_product_params *p, int64_t row, int64_t column,
                             float row_scaled) {
    store_value(p->dtype, p->y, row * p->ld_y + column,
                int8_output(int8_column_of(p, column), row_scaled));
}

/* Stores one sum as the op wants it, with a plain loop over the outlier columns. */
KB_FN void store_int8_sum(const int8_product_params *p, int64_t row, int64_t column, int32_t sum) {
    if (p->product) {
        p->product[row * p->ld_product + column] = sum;
        return;
    }
    float value = int8_row_scaled(sum, p->x_absmax[row]);
    const int64_t outliers = p->outlier_count ? *p->outlier_count : 0;
    for (int64_t i = 0; i < outliers; i++)
        value = f32_fma(load_value(p->dtype, p->x, row * p->ld_x + p->indices[i]),
                        (float)p->w[column * p->ld_w + p->indices[i]], value);
    store_int8_output(p, row, column, value);
}

#endif
