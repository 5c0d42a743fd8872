/* The reference for every floating-point product, and how close a result must come.
 *
 * The formats bound |y - ref| / |ref| on random data. With few outputs that ratio is noisy, since
 * a sum may cancel by chance, so it is applied only to cases with enough outputs and weights.
 * Every output of every case also has a bound of its own. Roundings of the terms add up to an
 * error whose standard deviation is below the tolerance times sigma, the root of the terms'
 * squares, whatever the sum comes to; an output may be a few of those off, then rounded. */
#ifndef KBIT_CHECK_PRODUCT_H
#define KBIT_CHECK_PRODUCT_H

#include "check/case.h"

/* The fewest outputs, and weights, on which the ratio of norms is judged. */
enum { PRODUCT_ENOUGH_SAMPLES = 512 };

/* A row of x that equals the one this far above it costs the reference nothing. It is odd, so that
 * a kernel that mistakes one tile of rows for another still shows. */
enum { PRODUCT_ROW_PERIOD = 7 };

/* The formats' tolerance for the type. */
double product_tolerance(element_type type);

/* The tolerance for any type with KBIT_EXEC_INT8_ACTIVATIONS. */
#define PRODUCT_INT8_TOLERANCE 2e-2

/* The f64 sum of x[i] * w[i] and bias. `error` gets what a kernel's sum may be off by. */
double product_sum(double tolerance, const float *x, const float *w, int64_t length, double bias,
                   double *error);

/* If that row of x repeats an earlier one from `first` on, expects the same of y and returns true.
 * `row_bytes` is also the distance between rows. */
bool expect_repeated_row(buffer *y, int64_t first, int64_t row, const void *x, size_t row_bytes);

/* Expects rows [first, end) of y to be x · wᵀ + bias. x is [rows of y, length], w is
 * [columns of y, length], and bias may be NULL. */
void expect_product(buffer *y, int64_t first, int64_t end, const float *x, const float *w,
                    int64_t length, const float *bias, double tolerance);

/* Moves what is expected of an output by a value that may be off by `error`. */
void expect_added(buffer *y, int64_t row, int64_t column, double value, double error);

/* Adds low · upᵀ to what is expected of all of y, which may have been rounded before. */
void expect_term(check_case *c, buffer *y, const float *low, const float *up, int64_t rank,
                 double tolerance);

#endif
