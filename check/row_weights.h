/* The formats with row blocks: INT4, NVFP4, FP8 and INT8. operands.c calls these for them. */
#ifndef KBIT_CHECK_ROW_WEIGHTS_H
#define KBIT_CHECK_ROW_WEIGHTS_H

#include "check/operands.h"

typedef enum { NO_FACTOR, ONE_FACTOR, FACTOR_PER_ROW } factor_kind;

enum { BY_CHANNEL = 0 };

struct row_format {
    kbit_type4 type;
    int block_size;
    kbit_dtype scale_dtype;
    bool zero_points;
    factor_kind factors;
};

/* Those of published checkpoints come first, and then those with awkward blocks. */
enum { USUAL_ROW_FORMATS = 15, ROW_FORMATS = 22 };
extern const row_format row_formats[ROW_FORMATS];

/* The usual formats of that type, one after another as `turn` counts up. */
const row_format *usual_row_format(kbit_type4 type, int turn);

/* The shortest row from `length` on that the format can have. */
int64_t row_length_for(const row_format *format, int64_t length);

/* The first `count` values of a tensor, in the case's next weight. */
weight4 row_weight_declare(check_case *c, const row_format *format, int64_t count,
                           int64_t row_length);
void row_weight_fill(check_case *c, weight4 *w);

/* Every code, and scales from the whole range, for a result that is exact. */
void row_weight_fill_wildly(check_case *c, weight4 *w);
void row_weight_spoil(check_case *c, weight4 *w);
float *row_weight_decode(check_case *c, const weight4 *w);

#endif
