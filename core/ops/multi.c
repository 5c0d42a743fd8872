/* matmul4_multi. Each product is a request of its own, so that it can fall back alone. */
#include <stdio.h>

#include "core/ops/routes.h"

static bool has_same_input(const kbit_matmul4_args *a, const kbit_matmul4_args *b) {
    return a->dtype == b->dtype && a->m == b->m && a->k == b->k && a->x == b->x &&
           a->ld_x == b->ld_x;
}

static kbit_status read_product(const request *whole, request *parts, int64_t index) {
    request *part = &parts[index];
    request_start(part, whole->device, KBIT_OP_MATMUL4, whole->query, &whole->exec);
    TRY(request_read(part, whole->args.matmul4_multi.products[index]));
    if (!has_same_input(&part->args.matmul4, &parts->args.matmul4))
        return REFUSE("its dtype, m, k, x or ld_x is not that of products[0]; use one input");
    for (int64_t other = 0; other < index; other++)
        check_apart(part, &parts[other]);
    return part->status;
}

/* It goes on after a refusal, so that the plan has the workspace of every product. */
static kbit_status query_each(const request *parts, int64_t count, kbit_plan *plan) {
    kbit_status status = KBIT_OK;
    char reason[MESSAGE_CAPACITY];
    for (int64_t i = 0; i < count; i++) {
        const kbit_status own = serve_step(&parts[i], KBIT_OP_MATMUL4, &parts[i].args, true, plan);
        if (own != KBIT_OK && status == KBIT_OK) {
            snprintf(reason, sizeof reason, "products[%" PRId64 "]: %s", i, kbit_last_error());
            status = own;
        }
    }
    return status == KBIT_OK ? KBIT_OK : FAIL(status, "%s", reason);
}

kbit_status serve_multi(request *call, kbit_plan *plan) {
    kbit_matmul4_multi_args *args = &call->args.matmul4_multi;
    request parts[KBIT_MOST_PRODUCTS];
    const kbit_matmul4_args *writing[KBIT_MOST_PRODUCTS];
    const int64_t count = args->count;
    args->count = 0;
    for (int64_t i = 0; i < count; i++) {
        const kbit_status status = read_product(call, parts, i);
        if (status != KBIT_OK)
            return FAIL(status, "products[%" PRId64 "]: %s", i, kbit_last_error());
        request_needs(call, parts[i].needed_minor, parts[i].needed_for);
        if (parts[i].writes)
            writing[args->count++] = &parts[i].args.matmul4;
    }
    call->writes = args->count > 0;
    args->products = writing;
    const kbit_status status = serve_natively(call, plan);
    args->products = NULL;
    if (status != KBIT_ERROR_UNSUPPORTED)
        return status;
    plan->route = KBIT_ROUTE_COMPOSED;
    plan->kernel = "matmul4+matmul4";
    /* All are queried before the first runs, so that a refusal has written nothing. */
    TRY(query_each(parts, count, plan));
    for (int64_t i = 0; i < count && !call->query; i++)
        TRY(serve_step(&parts[i], KBIT_OP_MATMUL4, &parts[i].args, false, plan));
    return KBIT_OK;
}
