#include "check/product.h"

#include <math.h>
#include <string.h>

enum { LANES = 8, DEVIATIONS = 5 };

double product_tolerance(element_type type) {
    return type == ELEMENT_BF16 ? 4e-3 : type == ELEMENT_F16 ? 6e-4 : 1e-5;
}

double product_sum(double tolerance, const float *x, const float *w, int64_t length, double bias,
                   double *error) {
    /* Separate lanes let the compiler use vectors. The squares only size the bound: f32 will do. */
    double sums[LANES] = {bias};
    float squares[LANES] = {(float)(bias * bias)};
    int64_t i = 0;
    for (; i + LANES <= length; i += LANES) {
        for (int lane = 0; lane < LANES; lane++) {
            const float term = x[i + lane] * w[i + lane];
            sums[lane] += (double)x[i + lane] * w[i + lane];
            squares[lane] += term * term;
        }
    }
    double sum = 0.0;
    double variance = 0.0;
    for (; i < length; i++) {
        const double term = (double)x[i] * w[i];
        sum += term;
        variance += term * term;
    }
    for (int lane = 0; lane < LANES; lane++) {
        sum += sums[lane];
        variance += squares[lane];
    }
    *error = DEVIATIONS * tolerance * sqrt(variance);
    return sum;
}

bool expect_repeated_row(buffer *y, int64_t first, int64_t row, const void *x, size_t row_bytes) {
    const int64_t earlier = row - PRODUCT_ROW_PERIOD;
    const char *rows = x;
    if (earlier < first ||
        memcmp(rows + (size_t)row * row_bytes, rows + (size_t)earlier * row_bytes, row_bytes) != 0)
        return false;
    memcpy(y->expected + row * y->columns, y->expected + earlier * y->columns,
           (size_t)y->columns * sizeof *y->expected);
    return true;
}

void expect_product(buffer *y, int64_t first, int64_t end, const float *x, const float *w,
                    int64_t length, const float *bias, double tolerance) {
    const int64_t outputs = y->columns;
    for (int64_t row = first; row < end; row++) {
        if (expect_repeated_row(y, first, row, x, (size_t)length * sizeof *x))
            continue;
        for (int64_t column = 0; column < outputs; column++) {
            double error;
            const double sum = product_sum(tolerance, x + row * length, w + column * length, length,
                                           bias ? bias[column] : 0.0, &error);
            expect_rounded(y, row, column, sum, error);
        }
    }
    if ((end - first) * outputs >= PRODUCT_ENOUGH_SAMPLES &&
        outputs * length >= PRODUCT_ENOUGH_SAMPLES)
        y->norm_tolerance = tolerance;
}

void expect_added(buffer *y, int64_t row, int64_t column, double value, double error) {
    const expectation before = y->expected[row * y->columns + column];
    expect_rounded(y, row, column, before.value + value, before.slack + error);
}

void expect_term(check_case *c, buffer *y, const float *low, const float *up, int64_t rank,
                 double tolerance) {
    expectation *terms = case_scratch(c, PRODUCT_ROW_PERIOD * y->columns, sizeof *terms);
    for (int64_t row = 0; row < y->rows; row++) {
        const float *factor = low + row * rank;
        const bool known =
            row >= PRODUCT_ROW_PERIOD &&
            memcmp(factor, factor - PRODUCT_ROW_PERIOD * rank, (size_t)rank * sizeof *low) == 0;
        expectation *term = terms + row % PRODUCT_ROW_PERIOD * y->columns;
        for (int64_t column = 0; column < y->columns; column++, term++) {
            if (!known)
                term->value =
                    product_sum(tolerance, factor, up + column * rank, rank, 0.0, &term->slack);
            expect_added(y, row, column, term->value, term->slack);
        }
    }
}
