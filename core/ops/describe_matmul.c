/* The arguments of the products with 4-bit and dense weights. */
#include "core/ops/request.h"

static void describe_groups(request *call, const kbit_weight4 **weight, const int64_t **offsets,
                            int64_t *groups, int64_t n, int64_t k) {
    check_size(call, "groups", groups);
    const int64_t each = check_product(call, "n * k", n, k);
    describe_weight(call, weight, check_product(call, "groups * (n * k)", *groups, each));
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

void describe_matmul4(request *call, kbit_matmul4_args *args) {
    const size_t size = check_head(call, args->dtype, args->reserved);
    CHECK_SHAPE();
    describe_weight(call, &args->weight, check_product(call, "n * k", args->n, args->k));
    MATRIX(x, OPERAND_IN, size, args->m, args->k);
    VECTOR(bias, OPERAND_IN | OPERAND_OPTIONAL, size, args->n);
    MATRIX(y, OPERAND_OUT, size, args->m, args->n);
}

void describe_matmul4_backward(request *call, kbit_matmul4_backward_args *args) {
    const size_t size = check_head(call, args->dtype, args->reserved);
    CHECK_SHAPE();
    describe_weight(call, &args->weight, check_product(call, "n * k", args->n, args->k));
    MATRIX(dy, OPERAND_IN, size, args->m, args->n);
    MATRIX(dx, OPERAND_OUT, size, args->m, args->k);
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
    CHECK_SIZE(groups);
    if (args->groups) {
        request_needs(call, 1, "a dense product in groups");
        VECTOR(offsets, OPERAND_IN, sizeof(int64_t), args->groups + 1);
    } else if (args->offsets) {
        request_refuse(call, "offsets is set, and groups is 0; set both, or neither");
    }
    const int64_t matrices = args->groups ? args->groups : 1;
    MATRIX(x, OPERAND_IN, size, args->m, args->k);
    MATRIX(w, OPERAND_IN, size,
           check_product(call, "groups * the rows of w", matrices, by_rows ? args->n : args->k),
           by_rows ? args->k : args->n);
    VECTOR(bias, OPERAND_IN | OPERAND_OPTIONAL, size,
           check_product(call, "groups * n", matrices, args->n));
    MATRIX(y, args->groups ? OPERAND_INOUT : OPERAND_OUT, size, args->m, args->n);
    if (args->groups)
        check_offsets(call, args->offsets, args->groups, args->m);
}
