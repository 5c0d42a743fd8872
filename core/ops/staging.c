/* Runs an op on the CPU plugin for a device whose own plugin cannot. The request's pointers and
 * codebooks are replaced by host copies, and the outputs are copied back. */
#include <stdlib.h>
#include <string.h>

#include "common/numerics/optimizer_rule.h"
#include "core/ops/routes.h"
#include "core/os/os.h"

typedef struct host_copy {
    struct host_copy *next;
    operand original;
    char *data;
} host_copy;

typedef struct {
    request *call;
    kbit_device *cpu;
    host_copy *copies;
    kbit_optimizer_tensor *tensors;
    const kbit_codebook *codebooks[MOST_CODEBOOKS];
} stage;

static kbit_status find_cpu(kbit_device *device, kbit_device **cpu) {
    *cpu = atomic_load(&device->staging_device);
    if (*cpu)
        return KBIT_OK;
    TRY(kbit_device_open(device->context, "cpu", cpu));
    if (*cpu == device || !(*cpu)->uses_host_memory)
        return FAIL(KBIT_ERROR_UNSUPPORTED, "there is no other plugin to run it on the CPU");
    TRY(kbit_device_prepare(*cpu));
    atomic_store(&device->staging_device, *cpu);
    return KBIT_OK;
}

static kbit_status stage_codebooks(stage *work) {
    for (int i = 0; i < work->call->codebook_count; i++) {
        const kbit_codebook **field = work->call->codebooks[i];
        const kbit_codebook_id id = codebook_record_of(*field)->standard_id;
        TRY(id ? kbit_codebook_standard(work->cpu, id, &work->codebooks[i])
               : kbit_codebook_create(work->cpu, (*field)->values, (*field)->size,
                                      &work->codebooks[i]));
        *field = work->codebooks[i];
    }
    return KBIT_OK;
}

static kbit_status transfer(const request *call, kbit_copy_kind kind, void *dst, const void *src,
                            size_t bytes) {
    const kbit_device *device = call->device;
    return device->runtime.copy(device->state, kind, dst, src, bytes, call->exec.stream);
}

static kbit_status download_operands(stage *work) {
    const request *call = work->call;
    for (int i = 0; i < call->operand_count; i++) {
        const operand *original = &call->operands[i];
        host_copy *copy = malloc(sizeof *copy);
        if (!copy)
            return OUT_OF_MEMORY();
        *copy = (host_copy){work->copies, *original, os_alloc(original->span)};
        work->copies = copy;
        if (!copy->data)
            return FAIL(KBIT_ERROR_MEMORY, "out of host memory for the %zu bytes of %s",
                        original->span, original->name);
        if (original->access & OPERAND_IN)
            TRY(transfer(call, KBIT_COPY_DOWNLOAD, copy->data, original->data, original->span));
        memcpy(original->field, &copy->data, sizeof copy->data);
    }
    return KBIT_OK;
}

static kbit_status download_tensors(stage *work) {
    request *call = work->call;
    kbit_optimizer_step_args *args = &call->args.optimizer_step;
    work->tensors = calloc((size_t)args->tensor_count, sizeof *work->tensors);
    if (!work->tensors)
        return OUT_OF_MEMORY();
    call->checks_reach = false; /* once was enough */
    for (int64_t i = 0; i < args->tensor_count; i++) {
        work->tensors[i] = *step_tensor(args, i);
        describe_optimizer_tensor(call, &work->tensors[i]);
        TRY(download_operands(work));
    }
    args->tensors = work->tensors;
    args->tensor_stride = sizeof *work->tensors;
    return KBIT_OK;
}

/* Row by row, because the gaps may belong to another operand or to other work. */
static kbit_status upload_outputs(const stage *work) {
    const request *call = work->call;
    for (const host_copy *copy = work->copies; copy; copy = copy->next) {
        const operand *original = &copy->original;
        if (!(original->access & OPERAND_OUT))
            continue;
        for (size_t row = 0; row < original->span; row += original->stride)
            TRY(transfer(call, KBIT_COPY_UPLOAD, original->data + row, copy->data + row,
                         original->row_bytes));
    }
    return call->device->runtime.stream_synchronize(call->device->state, call->exec.stream);
}

static kbit_status run_with_copies(stage *work, kbit_plan *plan) {
    request *call = work->call;
    TRY(download_operands(work));
    if (call->op == KBIT_OP_OPTIMIZER_STEP)
        TRY(download_tensors(work));
    TRY(serve_part(call, work->cpu, call->op, &call->args, false, plan));
    return upload_outputs(work);
}

static kbit_status run_on_cpu(stage *work, kbit_plan *plan) {
    request *call = work->call;
    TRY(stage_codebooks(work));
    if (call->query || call->device->uses_host_memory)
        return serve_part(call, work->cpu, call->op, &call->args, call->query, plan);
    return run_with_copies(work, plan);
}

static void release(stage *work) {
    while (work->copies) {
        host_copy *copy = work->copies;
        work->copies = copy->next;
        os_free(copy->data);
        free(copy);
    }
    free(work->tensors);
    for (int i = 0; i < MOST_CODEBOOKS; i++)
        kbit_codebook_destroy(work->codebooks[i]);
}

kbit_status serve_staged(request *call, const char *reason, kbit_plan *plan) {
    kbit_device *device = call->device;
    if (call->exec.flags & KBIT_EXEC_NO_STAGING)
        return FAIL(KBIT_ERROR_UNSUPPORTED,
                    "%s, and KBIT_EXEC_NO_STAGING forbids staging it through the CPU", reason);
    if (device_is_capturing(device, call->exec.stream))
        return FAIL(KBIT_ERROR_UNSUPPORTED,
                    "%s, and it cannot be staged through the CPU during a graph capture", reason);
    stage work = {.call = call};
    kbit_plan on_cpu = {0};
    const kbit_status status = find_cpu(device, &work.cpu) == KBIT_OK ? run_on_cpu(&work, &on_cpu)
                                                                      : KBIT_ERROR_UNSUPPORTED;
    if (status == KBIT_ERROR_UNSUPPORTED)
        kbit_set_error(status, "%s, and it cannot be staged: %s", reason, kbit_last_error());
    release(&work);
    TRY(status);

    plan->route = KBIT_ROUTE_STAGED;
    plan->kernel = on_cpu.kernel;
    if (!call->query && !atomic_exchange(&device->told_of_staging[call->op], true))
        context_log(device->context, KBIT_LOG_WARN, "%s on %s is staged through the CPU%s: %s",
                    kbit_op_name(call->op), device->id,
                    device->uses_host_memory ? " plugin" : ", which copies and synchronizes",
                    reason);
    return KBIT_OK;
}
