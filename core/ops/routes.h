/* The three ways to serve a checked request. Each sets what it can of the plan, whose
 * workspace_bytes has no slack for alignment yet. KBIT_ERROR_UNSUPPORTED means that the route
 * declined, wrote nothing, and left its reason in the thread's error. */
#ifndef KBIT_CORE_ROUTES_H
#define KBIT_CORE_ROUTES_H

#include "core/ops/request.h"

/* A request is large, so only what is used gets set. */
static inline void request_start(request *call, kbit_device *device, kbit_op op, bool query,
                                 const kbit_exec *exec) {
    call->device = device;
    call->op = op;
    call->query = query;
    call->exec = *exec;
}

/* Copies and checks `args`. The request arrives with its device, op, query and exec set. */
kbit_status request_read(request *call, const void *args);

/* Tries the three routes in turn. */
kbit_status serve_request(request *call, kbit_plan *plan);

/* The same for a checked op that is one step of `whole`, with its workspace and flags. The plan
 * keeps the largest workspace and the slowest route of its steps. */
kbit_status serve_step(const request *whole, kbit_op op, const void *args, bool query,
                       kbit_plan *plan);

kbit_status serve_multi(request *call, kbit_plan *plan);

kbit_status serve_natively(const request *call, kbit_plan *plan);
kbit_status serve_composed(const request *call, kbit_plan *plan);

/* Composes a product with a low-rank term from the plain one and a dense one. */
bool has_low_rank(const request *call);
kbit_status serve_low_rank(const request *call, kbit_plan *plan);

/* It redirects the request's pointers. `reason` is why the plugin did not serve. */
kbit_status serve_staged(request *call, const char *reason, kbit_plan *plan);

/* Runs or queries a plugin's own kernel, without workspace, as part of `whole`. */
kbit_status serve_part(const request *whole, kbit_device *device, kbit_op op, const void *args,
                       bool query, kbit_plan *plan);

#endif
