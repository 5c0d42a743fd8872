/* One case of a dense, 4-bit or int8 product, at a given shape. */
#ifndef KBIT_CHECK_PRODUCT_CASE_H
#define KBIT_CHECK_PRODUCT_CASE_H

#include "check/operands.h"

enum { LARGE_GROUPS = 3 }; /* in a case that grows */

typedef enum { GROW_NONE, GROW_M, GROW_N, GROW_K } growth;

/* The weights are [n, k]. A backward op sums over n, any other over k. */
typedef struct {
    int64_t m, n, k;
    bool usual; /* the standard codebooks and the common block size, as tuned kernels take */
    int turn;   /* counts the cases, to alternate between variants */
    growth grows;
    weight_kind kind;         /* 0 alternates between plain and nested scales */
    bool in_groups;           /* for the dense product */
    int64_t groups;           /* for a grouped 4-bit product; 0 picks a count */
    const row_format *format; /* in place of a kind; k may grow to suit it */
    int64_t rank;
    bool accumulates; /* for the dense product */
} shape;

static inline bool sums_over_n(kbit_op op) {
    return op == KBIT_OP_MATMUL4_BACKWARD || op == KBIT_OP_MATMUL4_GROUPED_BACKWARD;
}

void product_case(check_case *c, shape s);
void allow_int8_activations(check_case *c);

/* `width` is that of the result and `length` that of a sum, in either direction. */
shape wide_shape(check_case *c, int64_t m, int64_t width, int64_t length);

/* Offers shapes that fill a GPU, cheapest first, and runs those that reach a new kernel. `change`
 * may be NULL, and gets the type. */
typedef void (*shape_change)(check_case *c, shape *s, int type);
void ladder_cases(check_suite *suite, kbit_op op, kbit_dtype dtype, shape_change change, int type);

void variety_cases(check_suite *suite, kbit_op op);
void accumulating_cases(check_suite *suite);

/* The rest are the parts of a case, for the ops that are built from them. */

/* The operands of any low-bit product; an ungrouped one has one group and no offsets. */
typedef struct {
    shape s;
    int64_t groups;
    bool backward;
    buffer *x, *y, *bias, *offsets;
    buffer *low, *factor; /* the second is `up` or `down` */
    weight4 w;
} product4;

buffer *declare_bias(check_case *c, const void **slot, int64_t count);
void declare_forward_term(check_case *c, product4 *p, kbit_matmul4_args *args);
void product4_declare_weight(check_case *c, product4 *p);

/* Fills every operand but x, and states what y must be. */
void product4_expect(check_case *c, product4 *p, const float *x, bool special);

bool picks_special(check_case *c);

/* A special x has one row spoiled, which must spoil no other. */
void fill_x(check_case *c, buffer *x, bool special, int64_t outliers);

/* Some groups are empty, and rows may be left out at either end. */
void fill_offsets(check_case *c, buffer *offsets, int64_t m);

/* Without offsets, one group has all the rows. */
int64_t group_start(const buffer *offsets, int64_t group, int64_t m);

#endif
