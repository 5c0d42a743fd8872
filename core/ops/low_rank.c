/* A product with a low-rank term, for a plugin that does not fuse the two: the plain product, and
 * then a dense one that adds to its result. */
#include "core/ops/routes.h"

bool has_low_rank(const request *call) {
    return (call->op == KBIT_OP_MATMUL4 && call->args.matmul4.rank) ||
           (call->op == KBIT_OP_MATMUL4_BACKWARD && call->args.matmul4_backward.rank);
}

/* Takes the term out of `args`, and gives the product that adds it. */
static kbit_matmul_args take_term(kbit_op op, op_args *args) {
    kbit_matmul_args term;
    if (op == KBIT_OP_MATMUL4) {
        kbit_matmul4_args *p = &args->matmul4;
        term = (kbit_matmul_args){.dtype = p->dtype,
                                  .layout = KBIT_LAYOUT_NK,
                                  .m = p->m,
                                  .n = p->n,
                                  .k = p->rank,
                                  .x = p->low,
                                  .ld_x = p->ld_low,
                                  .w = p->up,
                                  .ld_w = p->ld_up,
                                  .y = p->y,
                                  .ld_y = p->ld_y};
        p->rank = p->ld_low = p->ld_up = 0;
        p->low = p->up = NULL;
    } else {
        kbit_matmul4_backward_args *p = &args->matmul4_backward;
        term = (kbit_matmul_args){.dtype = p->dtype,
                                  .layout = KBIT_LAYOUT_KN,
                                  .m = p->m,
                                  .n = p->k,
                                  .k = p->rank,
                                  .x = p->low,
                                  .ld_x = p->ld_low,
                                  .w = p->down,
                                  .ld_w = p->ld_down,
                                  .y = p->dx,
                                  .ld_y = p->ld_dx};
        p->rank = p->ld_low = p->ld_down = 0;
        p->low = p->down = NULL;
    }
    term.struct_size = sizeof term;
    term.flags = KBIT_MATMUL_ACCUMULATE;
    return term;
}

kbit_status serve_low_rank(const request *call, kbit_plan *plan) {
    op_args plain = call->args;
    const kbit_matmul_args term = take_term(call->op, &plain);
    plan->route = KBIT_ROUTE_COMPOSED;
    plan->kernel = call->op == KBIT_OP_MATMUL4 ? "matmul4+matmul" : "matmul4_backward+matmul";
    /* The second is queried before the first runs, so that a refusal has written nothing. */
    TRY(serve_step(call, KBIT_OP_MATMUL, &term, true, plan));
    TRY(serve_step(call, call->op, &plain, call->query, plan));
    return call->query ? KBIT_OK : serve_step(call, KBIT_OP_MATMUL, &term, false, plan);
}
