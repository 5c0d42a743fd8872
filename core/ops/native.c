/* From an op's number to its description and to the plugin's slot. */
#include <string.h>

#include "core/ops/routes.h"

#define CHECK_CAPACITY(constant, name)                                                             \
    _Static_assert(sizeof(kbit_##name##_args) <= KBIT_STRUCT_CAPACITY, #name " is too large");
KBIT_OPS(CHECK_CAPACITY)

#define READ_CASE(constant, name)                                                                  \
    case KBIT_OP_##constant:                                                                       \
        TRY(struct_read(&call->args, sizeof call->args.name, args, "args"));                       \
        describe_##name(call, &call->args.name);                                                   \
        return call->status;

kbit_status request_read(request *call, const void *args) {
    call->status = KBIT_OK;
    call->writes = false;
    call->needed_minor = 0;
    call->needed_for = NULL;
    call->operand_count = call->codebook_count = 0;
    call->checks_reach =
        call->device->runtime.can_reach && !(call->exec.flags & KBIT_EXEC_TRUST_POINTERS);
    memset(&call->args, 0, sizeof call->args);
    switch (call->op) {
        KBIT_OPS(READ_CASE)
    default:
        return REFUSE("op is %d; use a KBIT_OP_ constant", (int)call->op);
    }
}

#define SLOT_CASE(constant, name)                                                                  \
    case KBIT_OP_##constant:                                                                       \
        if (device->ops.name)                                                                      \
            return device->ops.name(device->state, &call->args.name, slot_call);                   \
        break;

static kbit_status call_slot(const request *call, kbit_call *slot_call) {
    const kbit_device *device = call->device;
    if (call->needed_minor > device->table->understood_minor)
        return FAIL(KBIT_ERROR_UNSUPPORTED,
                    "%s needs ABI %d.%" PRIu32 ", and the %s plugin was written for %d.%" PRIu32,
                    call->needed_for, KBIT_ABI_MAJOR, call->needed_minor, device->info.backend,
                    KBIT_ABI_MAJOR, device->table->understood_minor);
    error_clear();
    switch (call->op) {
        KBIT_OPS(SLOT_CASE)
    default:
        break;
    }
    return FAIL(KBIT_ERROR_UNSUPPORTED, "the %s plugin lacks %s", device->info.backend,
                kbit_op_name(call->op));
}

kbit_status serve_natively(const request *call, kbit_plan *plan) {
    plan->route = KBIT_ROUTE_NATIVE;
    if (!call->writes) {
        plan->kernel = "none";
        return KBIT_OK;
    }
    const kbit_exec *exec = &call->exec;
    PADDED(kbit_call) padded = {0};
    kbit_call *slot_call = &padded.value;
    slot_call->struct_size = sizeof *slot_call;
    slot_call->stream = exec->stream;
    slot_call->workspace = exec->workspace;
    slot_call->workspace_bytes = exec->workspace_bytes;
    slot_call->num_threads = exec->num_threads;
    slot_call->flags = exec->flags;
    slot_call->tier = call->device->info.tier_count - 1;
    slot_call->query = call->query;
    const kbit_status status = call_slot(call, slot_call);
    if (status != KBIT_OK && !*kbit_last_error())
        kbit_set_error(status, "the %s plugin %s the call, and gave no reason",
                       call->device->info.backend,
                       status == KBIT_ERROR_UNSUPPORTED ? "declined" : "failed");
    plan->kernel = slot_call->kernel ? slot_call->kernel : "unnamed";
    plan->workspace_bytes = slot_call->workspace_wanted;
    return status;
}

kbit_status serve_part(const request *whole, kbit_device *device, kbit_op op, const void *args,
                       bool query, kbit_plan *plan) {
    request part;
    part.device = device;
    part.op = op;
    part.query = query;
    /* A part's weights may be what the part before it wrote, so they are never constant.
     * The workspace is the whole's, so there is none for the vendor route. */
    part.exec = (kbit_exec){.stream = device == whole->device ? whole->exec.stream : NULL,
                            .num_threads = whole->exec.num_threads,
                            .flags = KBIT_EXEC_TRUST_POINTERS | KBIT_EXEC_NO_VENDOR};
    TRY(request_read(&part, args));
    return serve_natively(&part, plan);
}
