/* The three ways to serve a checked request. Each sets what it can of the plan, whose
 * workspace_bytes has no slack for alignment yet. KBIT_ERROR_UNSUPPORTED means that the route
 * declined, wrote nothing, and left its reason in the thread's error. */
#ifndef KBIT_CORE_ROUTES_H
#define KBIT_CORE_ROUTES_H

#include "core/ops/request.h"

/* Copies and checks `args`. The request arrives with its device, op, query and exec set. */
kbit_status request_read(request *call, const void *args);

kbit_status serve_natively(const request *call, kbit_plan *plan);
kbit_status serve_composed(const request *call, kbit_plan *plan);

/* It redirects the request's pointers. `reason` is why the plugin did not serve. */
kbit_status serve_staged(request *call, const char *reason, kbit_plan *plan);

/* Runs or queries a plugin's own kernel, without workspace, as part of `whole`. */
kbit_status serve_part(const request *whole, kbit_device *device, kbit_op op, const void *args,
                       bool query, kbit_plan *plan);

#endif
