#include "checkpoint/layer/call.h"

#include "checkpoint/schemes/scheme.h"

enum { SCRATCH_ALIGNMENT = 256 };

#define LARGEST_SCRATCH (SIZE_MAX / 4)

/* An aligned address that none of the operands covers, for a query that was lent too little. */
static void *imaginary_scratch(size_t bytes) {
    const uintptr_t address = (UINTPTR_MAX - bytes) / SCRATCH_ALIGNMENT * SCRATCH_ALIGNMENT;
    return (void *)address; // NOLINT(performance-no-int-to-ptr): it is never read
}

static kbit_status check_staging(const layer_call *call) {
    if (call->plan.route != KBIT_ROUTE_STAGED || !(call->exec.flags & KBIT_EXEC_NO_STAGING))
        return KBIT_OK;
    return FAIL(KBIT_ERROR_UNSUPPORTED,
                "it needs %zu bytes of workspace, and KBIT_EXEC_NO_STAGING forbids allocating them",
                call->scratch_bytes);
}

kbit_status call_scratch(layer_call *call, int64_t rows, int64_t columns, kbit_dtype dtype,
                         void **scratch) {
    size_t bytes;
    *scratch = NULL;
    if (__builtin_mul_overflow(rows, columns, &bytes) ||
        __builtin_mul_overflow(bytes, kbit_dtype_size(dtype), &bytes) || bytes > LARGEST_SCRATCH)
        return FAIL(KBIT_ERROR_ARGUMENT, "%lld x %lld values are too many", (long long)rows,
                    (long long)columns);
    if (bytes == 0)
        return KBIT_OK;
    kbit_exec *exec = &call->exec;
    call->scratch_bytes = bytes + SCRATCH_ALIGNMENT - 1;
    if (exec->workspace && exec->workspace_bytes >= call->scratch_bytes) {
        *scratch = (char *)exec->workspace + -(uintptr_t)exec->workspace % SCRATCH_ALIGNMENT;
        exec->workspace = (char *)exec->workspace + call->scratch_bytes;
        exec->workspace_bytes -= call->scratch_bytes;
        call->plan.route = KBIT_ROUTE_COMPOSED;
        return KBIT_OK;
    }
    call->plan.route = KBIT_ROUTE_STAGED;
    if (call->is_query) {
        *scratch = imaginary_scratch(bytes);
        exec->flags |= KBIT_EXEC_TRUST_POINTERS;
        return KBIT_OK;
    }
    TRY(check_staging(call));
    TRY(kbit_alloc(call->device, KBIT_MEMORY_DEVICE, bytes, &call->allocated));
    *scratch = call->allocated;
    return KBIT_OK;
}

/* A query goes on past an op that lacks workspace, so that the plan covers them all. */
kbit_status call_op(layer_call *call, kbit_op op, const void *args) {
    if (!call->is_query)
        return kbit_run(call->device, op, args, &call->exec);
    kbit_plan own = {.struct_size = sizeof own};
    kbit_plan *plan = &call->plan;
    const kbit_status status = kbit_query(call->device, op, args, &call->exec, &own);
    if (status == KBIT_ERROR_UNSUPPORTED)
        call->is_unsupported = true;
    else
        TRY(status);
    if (op != KBIT_OP_GATHER_COLUMNS)
        plan->kernel = own.kernel;
    if (own.workspace_bytes > plan->workspace_bytes)
        plan->workspace_bytes = own.workspace_bytes;
    if (own.route > plan->route)
        plan->route = own.route;
    return KBIT_OK;
}

static kbit_status serve(layer_call *call, layer_work *work, const void *args,
                         const kbit_exec *exec) {
    if (!call->layer)
        return FAIL(KBIT_ERROR_ARGUMENT, "`layer` is NULL");
    call->device = ((const loaded_layer *)call->layer)->pool.device;
    call->exec.struct_size = sizeof call->exec;
    TRY(exec ? struct_read(&call->exec, sizeof call->exec, exec, "exec") : KBIT_OK);
    TRY(work(call, args));
    TRY(check_staging(call));
    return call->is_unsupported ? KBIT_ERROR_UNSUPPORTED : KBIT_OK;
}

static kbit_status with_name(const char *name, kbit_status status) {
    return status == KBIT_OK ? KBIT_OK : kbit_set_error(status, "%s: %s", name, kbit_last_error());
}

kbit_status layer_run(const char *name, layer_work *work, const kbit_layer *layer, const void *args,
                      const kbit_exec *exec) {
    layer_call call = {.layer = layer};
    const kbit_status status = with_name(name, serve(&call, work, args, exec));
    const kbit_status freed = call.allocated ? kbit_free(call.device, call.allocated) : KBIT_OK;
    return status == KBIT_OK ? freed : status;
}

kbit_status layer_query(const char *name, layer_work *work, const kbit_layer *layer,
                        const void *args, const kbit_exec *exec, kbit_plan *plan) {
    layer_call call = {.layer = layer, .is_query = true};
    const kbit_status status = with_name(name, serve(&call, work, args, exec));
    if (status == KBIT_ERROR_UNSUPPORTED)
        call.plan = (kbit_plan){.kernel = "", .workspace_bytes = call.plan.workspace_bytes};
    else
        TRY(status);
    call.plan.workspace_bytes += call.scratch_bytes;
    TRY(struct_write(plan, &call.plan, sizeof call.plan, "plan"));
    return status;
}
