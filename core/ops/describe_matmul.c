/* The arguments of the products with low-bit and dense weights. */
#include "core/ops/request.h"

static void describe_groups(request *call, const kbit_weight4 **weight, const int64_t **offsets,
                            int64_t *groups, int64_t n, int64_t k) {
    check_size(call, "groups", groups);
    const int64_t each = check_product(call, "n * k", n, k);
    describe_matrices(call, weight, check_product(call, "groups * (n * k)", *groups, each), k);
    add_vector(call, "offsets", (void *)offsets, OPERAND_IN, sizeof(int64_t),
               *groups ? *groups + 1 : 0);
}

static void check_offsets(request *call, const int64_t *offsets, int64_t groups, int64_t m) {
    call->writes = call->writes && groups > 0;
    if (call->status != KBIT_OK || groups == 0 || call->query || !call->device->uses_host_memory)
        return;
    for (int64_t i = 0, least = 0; i <= groups; least = offsets[i++]) {
        if (offsets[i] < least || offsets[i] > m) {
            request_refuse(call,
                           "offsets[%" PRId64 "] is %" PRId64 "; use %" PRId64 " to %" PRId64
                           ", since offsets must not fall or pass m",
                           i, offsets[i], least, m);
            return;
        }
    }
}

static void check_rank(request *call, int64_t *rank, bool has_factors) {
    check_size(call, "rank", rank);
    if (*rank)
        request_needs(call, 2, "a low-rank term");
    else if (has_factors)
        request_refuse(call,
                       "a factor of the low-rank term is set, and rank is 0; set all, or none");
}

static void describe_optional_groups(request *call, int64_t *groups, const int64_t **offsets) {
    check_size(call, "groups", groups);
    if (*groups)
        add_vector(call, "offsets", (void *)offsets, OPERAND_IN, sizeof(int64_t), *groups + 1);
    else if (*offsets)
        request_refuse(call, "offsets is set, and groups is 0; set both, or neither");
}

void describe_matmul4(request *call, kbit_matmul4_args *args) {
    const size_t size = check_head(call, args->dtype, args->reserved);
    CHECK_SHAPE();
    describe_matrices(call, &args->weight, check_product(call, "n * k", args->n, args->k), args->k);
    MATRIX(x, OPERAND_IN, size, args->m, args->k);
    VECTOR(bias, OPERAND_IN | OPERAND_OPTIONAL, size, args->n);
    MATRIX(y, OPERAND_OUT, size, args->m, args->n);
    check_rank(call, &args->rank, args->low || args->up);
    if (args->rank) {
        MATRIX(low, OPERAND_IN, size, args->m, args->rank);
        MATRIX(up, OPERAND_IN, size, args->n, args->rank);
    }
}

void describe_matmul4_backward(request *call, kbit_matmul4_backward_args *args) {
    const size_t size = check_head(call, args->dtype, args->reserved);
    CHECK_SHAPE();
    describe_matrices(call, &args->weight, check_product(call, "n * k", args->n, args->k), args->k);
    MATRIX(dy, OPERAND_IN, size, args->m, args->n);
    MATRIX(dx, OPERAND_OUT, size, args->m, args->k);
    check_rank(call, &args->rank, args->low || args->down);
    if (args->rank) {
        MATRIX(low, OPERAND_IN, size, args->m, args->rank);
        MATRIX(down, OPERAND_IN, size, args->rank, args->k);
    }
}

/* multi.c describes each product. */
void describe_matmul4_multi(request *call, kbit_matmul4_multi_args *args) {
    request_needs(call, 2, "matmul4_multi");
    if (args->count < 0 || args->count > KBIT_MOST_PRODUCTS)
        request_refuse(call, "count is %" PRId64 "; use 0 to %d products", args->count,
                       KBIT_MOST_PRODUCTS);
    else if (args->count && !args->products)
        request_refuse(call, "products is NULL; pass %" PRId64 " pointers", args->count);
}

void describe_matmul4_grouped(request *call, kbit_matmul4_grouped_args *args) {
    const size_t size = check_head(call, args->dtype, args->reserved);
    CHECK_SHAPE();
    describe_groups(call, &args->weight, &args->offsets, &args->groups, args->n, args->k);
    MATRIX(x, OPERAND_IN, size, args->m, args->k);
    VECTOR(bias, OPERAND_IN | OPERAND_OPTIONAL, size,
           check_product(call, "groups * n", args->groups, args->n));
    MATRIX(y, OPERAND_INOUT, size, args->m, args->n);
    check_offsets(call, args->offsets, args->groups, args->m);
}

void describe_matmul4_grouped_backward(request *call, kbit_matmul4_grouped_backward_args *args) {
    const size_t size = check_head(call, args->dtype, args->reserved);
    CHECK_SHAPE();
    describe_groups(call, &args->weight, &args->offsets, &args->groups, args->n, args->k);
    MATRIX(dy, OPERAND_IN, size, args->m, args->n);
    MATRIX(dx, OPERAND_INOUT, size, args->m, args->k);
    check_offsets(call, args->offsets, args->groups, args->m);
}

void describe_matmul(request *call, kbit_matmul_args *args) {
    const size_t size = check_dtype(call, args->dtype);
    const bool by_rows = args->layout == KBIT_LAYOUT_NK;
    if (!by_rows && args->layout != KBIT_LAYOUT_KN)
        request_refuse(call, "layout is %d; use KBIT_LAYOUT_NK or KBIT_LAYOUT_KN",
                       (int)args->layout);
    CHECK_SHAPE();
    describe_optional_groups(call, &args->groups, &args->offsets);
    if (args->groups)
        request_needs(call, 1, "a dense product in groups");
    if (args->flags & ~(uint64_t)KBIT_MATMUL_ACCUMULATE)
        request_refuse(call, "flags is 0x%" PRIx64 "; use KBIT_MATMUL_ACCUMULATE or 0",
                       args->flags);
    if (args->flags)
        request_needs(call, 2, "KBIT_MATMUL_ACCUMULATE");
    const int64_t matrices = args->groups ? args->groups : 1;
    MATRIX(x, OPERAND_IN, size, args->m, args->k);
    MATRIX(w, OPERAND_IN, size,
           check_product(call, "groups * the rows of w", matrices, by_rows ? args->n : args->k),
           by_rows ? args->k : args->n);
    VECTOR(bias, OPERAND_IN | OPERAND_OPTIONAL, size,
           check_product(call, "groups * n", matrices, args->n));
    MATRIX(y, args->groups || args->flags ? OPERAND_INOUT : OPERAND_OUT, size, args->m, args->n);
    if (args->groups)
        check_offsets(call, args->offsets, args->groups, args->m);
}

static void check_order(request *call, const int32_t *order, int64_t count, int64_t columns) {
    if (call->status != KBIT_OK || call->query || !call->device->uses_host_memory)
        return;
    for (int64_t i = 0; i < count; i++) {
        if (order[i] < 0 || order[i] >= columns) {
            request_refuse(call, "order[%" PRId64 "] is %" PRId32 "; use 0 to %" PRId64, i,
                           order[i], columns - 1);
            return;
        }
    }
}

void describe_gather_columns(request *call, kbit_gather_columns_args *args) {
    const size_t size = check_head(call, args->dtype, args->reserved);
    request_needs(call, 2, "gather_columns");
    CHECK_SIZE(m);
    CHECK_SIZE(columns);
    describe_optional_groups(call, &args->groups, &args->offsets);
    const int64_t entries =
        check_product(call, "groups * columns", args->groups ? args->groups : 1, args->columns);
    MATRIX(x, OPERAND_IN, size, args->m, args->columns);
    VECTOR(order, OPERAND_IN, sizeof(int32_t), entries);
    MATRIX(y, args->groups ? OPERAND_INOUT : OPERAND_OUT, size, args->m, args->columns);
    check_order(call, args->order, entries, args->columns);
    if (args->groups)
        check_offsets(call, args->offsets, args->groups, args->m);
}
