/* Inputs that several families of cases share. */
#ifndef KBIT_CHECK_OPERANDS_H
#define KBIT_CHECK_OPERANDS_H

#include "check/case.h"

enum {
    BLOCK4_SIZES = 8,
    USUAL_BLOCK4 = 64,
    MX_BLOCK = 32,
    MX_BIAS = 127,
    MX_NAN = 255,
    INT8_LIMIT = 127
};

/* How a weight stores its scales. Most cases alternate between the first two. */
typedef enum {
    WEIGHT_PLAIN,
    WEIGHT_NESTED,
    WEIGHT_JOINED, /* nested, with an offset for each nested absmax */
    WEIGHT_MXFP4,
    WEIGHT_KINDS,
} weight_kind;

typedef struct row_format row_format; /* in row_weights.h */

/* A random tensor in one of the case's weights. */
typedef struct {
    kbit_weight4 *stored;
    const row_format *format; /* NULL for a flat one, which has a kind */
    int64_t count;
    weight_kind kind;
    book_id book, nested_book;
    buffer *codes, *absmax, *scale_codes, *nested_absmax, *device_offset, *offsets;
    buffer *scales, *zero_points, *factors;
} weight4;

/* A `usual` weight has the standard codebooks. */
weight4 weight4_declare(check_case *c, int64_t count, int64_t block_size, weight_kind kind,
                        bool usual);
void weight4_fill(check_case *c, weight4 *w);

/* Gives one block, or one run of nested blocks, a scale of NaN. */
void weight4_spoil(check_case *c, weight4 *w);

/* All the values, exactly, as scratch. */
float *weight4_decode(check_case *c, const weight4 *w);

/* A zero, an extreme of the type, or a value that is not finite. */
double special_value(check_case *c, element_type type);

/* A magnitude from the type's subnormals to near its largest value. */
double any_magnitude(check_case *c, element_type type);

/* Gives some values of the first row any magnitude, or a special value. `b` may be NULL. */
void scatter_extremes(check_case *c, buffer *b);

/* Puts values at or above the threshold into about `count` columns of x. */
void plant_outliers(check_case *c, buffer *x, int64_t count, double threshold);

/* The reference for int8_quantize on rows * columns values without gaps. All are scratch. */
typedef struct {
    int8_t *codes;
    float *absmax;
    uint8_t *outliers;
} int8_codes;
int8_codes int8_encode(check_case *c, const float *x, int64_t rows, int64_t columns, kbit_axis axis,
                       double threshold);

#endif
