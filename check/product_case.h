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
    weight_kind kind; /* 0 alternates between plain and nested scales */
    bool in_groups;   /* for the dense product */
    int64_t groups;   /* for a grouped 4-bit product; 0 picks a count */
} shape;

static inline bool sums_over_n(kbit_op op) {
    return op == KBIT_OP_MATMUL4_BACKWARD || op == KBIT_OP_MATMUL4_GROUPED_BACKWARD;
}

void product_case(check_case *c, shape s);

#endif
