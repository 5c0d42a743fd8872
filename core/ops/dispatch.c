/* The ops' entry points. A query and a run take the same path. On a prepared device that path takes
 * no lock and allocates nothing, unless the op is staged. */
#include <stdio.h>

#include "core/ops/routes.h"

enum {
    KNOWN_FLAGS = KBIT_EXEC_NO_STAGING | KBIT_EXEC_CONSTANT_WEIGHTS | KBIT_EXEC_TRUST_POINTERS |
                  KBIT_EXEC_INT8_ACTIVATIONS | KBIT_EXEC_NO_VENDOR | KBIT_EXEC_PREFER_VENDOR,
    WORKSPACE_SLACK = KBIT_WORKSPACE_ALIGNMENT - 1,
};

#define OP_NAME(constant, name) #name,
static const char *const op_names[] = {KBIT_OPS(OP_NAME)};

const char *kbit_op_name(kbit_op op) {
    return (size_t)op < COUNT_OF(op_names) ? op_names[op] : NULL;
}

static kbit_status read_exec(kbit_exec *exec, const kbit_exec *given) {
    *exec = (kbit_exec){0};
    if (!given)
        return KBIT_OK;
    TRY(struct_read(exec, sizeof *exec, given, "exec"));
    if (exec->flags & ~(uint32_t)KNOWN_FLAGS)
        return REFUSE("exec.flags is 0x%" PRIx32 "; use only KBIT_EXEC_ flags that kbit %s has",
                      exec->flags, KBIT_VERSION);
    if (exec->num_threads < 0 || exec->num_threads > MOST_THREADS)
        return REFUSE("exec.num_threads is %" PRId32 "; use 1 to %d, or 0 for the default",
                      exec->num_threads, MOST_THREADS);
    if (!exec->workspace && exec->workspace_bytes)
        return REFUSE("exec.workspace is NULL; pass %zu bytes, or set workspace_bytes to 0",
                      exec->workspace_bytes);
    return KBIT_OK;
}

/* All of the slack is taken, so that the choice of kernel does not depend on the address. */
static kbit_status align_workspace(const kbit_device *device, kbit_exec *exec) {
    if (exec->workspace_bytes <= WORKSPACE_SLACK) {
        exec->workspace = NULL;
        exec->workspace_bytes = 0;
        return KBIT_OK;
    }
    if (!(exec->flags & KBIT_EXEC_TRUST_POINTERS))
        TRY(device_check_reach(device, "exec.workspace", exec->workspace));
    exec->workspace = (char *)exec->workspace + (-(uintptr_t)exec->workspace & WORKSPACE_SLACK);
    exec->workspace_bytes -= WORKSPACE_SLACK;
    return KBIT_OK;
}

__attribute__((noinline)) static kbit_status fall_back(request *call, kbit_plan *plan) {
    kbit_device *device = call->device;
    char reason[MESSAGE_CAPACITY / 4];
    snprintf(reason, sizeof reason, "%s", kbit_last_error());
    const kbit_status status =
        has_low_rank(call) ? serve_low_rank(call, plan) : serve_composed(call, plan);
    if (status == KBIT_OK && !call->query &&
        !atomic_exchange(&device->told_of_composition[call->op], true))
        context_log(device->context, KBIT_LOG_INFO, "%s on %s is composed as %s: %s",
                    op_names[call->op], device->id, plan->kernel, reason);
    if (status != KBIT_ERROR_UNSUPPORTED)
        return status;
    if (plan->workspace_bytes > call->exec.workspace_bytes)
        text_append(reason, sizeof reason, " (%zu bytes of workspace would keep it on the device)",
                    plan->workspace_bytes + WORKSPACE_SLACK);
    return serve_staged(call, reason, plan);
}

kbit_status serve_request(request *call, kbit_plan *plan) {
    const kbit_status status = serve_natively(call, plan);
    return status == KBIT_ERROR_UNSUPPORTED ? fall_back(call, plan) : status;
}

kbit_status serve_step(const request *whole, kbit_op op, const void *args, bool query,
                       kbit_plan *plan) {
    request part;
    request_start(&part, whole->device, op, query, &whole->exec);
    part.exec.flags |= KBIT_EXEC_TRUST_POINTERS;
    /* The promise is about the packed weights. The factors of a term may be freshly written. */
    if (op == KBIT_OP_MATMUL)
        part.exec.flags &= ~(uint32_t)KBIT_EXEC_CONSTANT_WEIGHTS;
    TRY(request_read(&part, args));
    kbit_plan own = {0};
    const kbit_status status = serve_request(&part, &own);
    if (own.workspace_bytes > plan->workspace_bytes)
        plan->workspace_bytes = own.workspace_bytes;
    if (own.route > plan->route)
        plan->route = own.route;
    return status;
}

static kbit_status serve(request *call, const void *args, const kbit_exec *exec, kbit_plan *plan) {
    TRY(read_exec(&call->exec, exec));
    TRY(device_prepare_for(call->device, call->exec.stream));
    TRY(align_workspace(call->device, &call->exec));
    if (call->exec.num_threads == 0)
        call->exec.num_threads = call->device->context->options.num_threads;
    if (call->device->context->options.activations == KBIT_ACTIVATIONS_INT8)
        call->exec.flags |= KBIT_EXEC_INT8_ACTIVATIONS;
    if (call->device->context->options.flags & KBIT_CONTEXT_NO_VENDOR)
        call->exec.flags |= KBIT_EXEC_NO_VENDOR;
    TRY(request_read(call, args));
    return call->op == KBIT_OP_MATMUL4_MULTI ? serve_multi(call, plan) : serve_request(call, plan);
}

static kbit_status dispatch(kbit_device *device, kbit_op op, const void *args,
                            const kbit_exec *exec, bool query, kbit_plan *plan) {
    if (!kbit_op_name(op))
        return REFUSE("op is %d; use a KBIT_OP_ constant below %d, or a newer libkbit", (int)op,
                      KBIT_OP_COUNT);
    request call; /* large, so only what is used gets set */
    call.device = device;
    call.op = op;
    call.query = query;
    const kbit_status status = serve(&call, args, exec, plan);
    if (status != KBIT_OK)
        kbit_set_error(status, "%s: %s", op_names[op], kbit_last_error());
    return status;
}

kbit_status kbit_run(kbit_device *device, kbit_op op, const void *args, const kbit_exec *exec) {
    static const char *const route_notes[] = {
        [KBIT_ROUTE_NATIVE] = "",
        [KBIT_ROUTE_COMPOSED] = " route=composed",
        [KBIT_ROUTE_STAGED] = " route=staged",
    };
    kbit_plan plan = {0};
    TRY(dispatch(device, op, args, exec, false, &plan));
    if (device->context->options.log_level == KBIT_LOG_TRACE)
        context_log(device->context, KBIT_LOG_TRACE, "op=%s device=%s kernel=%s%s", op_names[op],
                    device->id, plan.kernel, route_notes[plan.route]);
    return KBIT_OK;
}

kbit_status kbit_query(kbit_device *device, kbit_op op, const void *args, const kbit_exec *exec,
                       kbit_plan *plan) {
    kbit_plan chosen = {0};
    const kbit_status status = dispatch(device, op, args, exec, true, &chosen);
    /* A call that is unsupported only for want of workspace still says how much. */
    if (status == KBIT_ERROR_UNSUPPORTED)
        chosen = (kbit_plan){.kernel = "", .workspace_bytes = chosen.workspace_bytes};
    else if (status != KBIT_OK)
        return status;
    if (chosen.workspace_bytes)
        chosen.workspace_bytes += WORKSPACE_SLACK;
    TRY(struct_write(plan, &chosen, sizeof chosen, "plan"));
    return status;
}

#define OP_FUNCTIONS(constant, name)                                                               \
    kbit_status kbit_##name(kbit_device *device, const kbit_##name##_args *args,                   \
                            const kbit_exec *exec) {                                               \
        return kbit_run(device, KBIT_OP_##constant, args, exec);                                   \
    }                                                                                              \
    kbit_status kbit_##name##_query(kbit_device *device, const kbit_##name##_args *args,           \
                                    const kbit_exec *exec, kbit_plan *plan) {                      \
        return kbit_query(device, KBIT_OP_##constant, args, exec, plan);                           \
    }
KBIT_OPS(OP_FUNCTIONS)
