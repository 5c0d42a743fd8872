#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "tests/check/faulty.h"

enum { WORKSPACE_BYTES = 1000 };

static const kbit_plugin *cpu;

static bool fault_is(const char *name) {
    const char *fault = getenv(FAULT_VARIABLE);
    return fault && strcmp(fault, name) == 0;
}

/* The CPU kernels get no workspace: it is only there to be misused. */
static kbit_call plain_call(void) {
    return (kbit_call){.struct_size = sizeof(kbit_call), .num_threads = 1};
}

static void run_quantize8(const task *work) {
    kbit_quantize8_args args = work->args.quantize8;
    kbit_call call = plain_call();
    uint8_t *last = args.codes + args.count - 1;
    const uint8_t poison = *last;
    if (fault_is("narrow-index"))
        args.count %= NARROW_INDEX_LIMIT;
    cpu->ops->quantize8(work->device, &args, &call);
    if (fault_is("wrong-code"))
        *last ^= 1;
    if (fault_is("unwritten"))
        *last = poison;
    if (fault_is("past-end"))
        last[1] = 0;
    if (fault_is("before-start"))
        args.absmax[-1] = 0.0F;
    if (fault_is("writes-input"))
        *(uint8_t *)args.input ^= 1;
}

static void nudge_every_bf16(const kbit_matmul_args *args) {
    for (int64_t row = 0; args->dtype == KBIT_BF16 && row < args->m; row++)
        for (int64_t column = 0; column < args->n; column++)
            ((uint16_t *)args->y)[row * args->ld_y + column]++;
}

/* Larger than any case that every device runs. */
static bool is_wide(const kbit_matmul_args *args) {
    return args->m > 100 && args->n > 2000;
}

static void run_matmul(const task *work) {
    static unsigned runs;
    kbit_matmul_args args = work->args.matmul;
    kbit_call call = plain_call();
    uint8_t *workspace = work->call.workspace;
    const size_t value_bytes = args.dtype == KBIT_F32 ? 4 : 2;
    if (fault_is("drops-term") && args.k > 1 && args.m * args.n < 64)
        args.k--;
    if (fault_is("wide-only") && is_wide(&args))
        args.m--;
    if (fault_is("trusts-workspace") && workspace && workspace[0])
        return;
    if (fault_is("constant-weights") && (work->call.flags & KBIT_EXEC_CONSTANT_WEIGHTS))
        return;
    cpu->ops->matmul(work->device, &args, &call);
    if (fault_is("writes-gap") && args.m > 1 && args.ld_y > args.n)
        memset((char *)args.y + (size_t)args.n * value_bytes, 0, value_bytes);
    if (fault_is("one-unit-off") && args.k)
        nudge_every_bf16(&args);
    if (fault_is("unrepeatable") && args.dtype == KBIT_F32 && args.k)
        *(uint32_t *)args.y ^= runs++ & 1U;
    if (fault_is("past-workspace") && workspace)
        memset(workspace, 0, work->call.workspace_bytes + KBIT_WORKSPACE_ALIGNMENT);
}

static void run_optimizer_step(const task *work) {
    kbit_optimizer_step_args args = work->args.optimizer_step;
    kbit_call call = plain_call();
    if (fault_is("wrong-beta") && args.max_unorm > 0.0)
        args.beta1 *= 1.0 - 1e-5;
    if (fault_is("other-noise"))
        args.seed++;
    if (fault_is("host-step"))
        args.device_step = NULL;
    if (fault_is("short-list") && args.tensor_count > 64)
        args.tensor_count = 64;
    if (!fault_is("paged") || !is_paged(args.tensors->param))
        cpu->ops->optimizer_step(work->device, &args, &call);
}

static kbit_status start(task *work, void *device, kbit_call *call) {
    if (!call->kernel)
        call->kernel = "faulty";
    if (call->query) {
        free(work->owned);
        return KBIT_OK;
    }
    const bool strays = fault_is(is_capturing() ? "uncaptured" : "ignores-stream");
    work->device = device;
    work->call = *call;
    return submit(work, strays ? NULL : call->stream);
}

static kbit_status quantize8(void *device, const kbit_quantize8_args *args, kbit_call *call) {
    return start(&(task){.run = run_quantize8, .args.quantize8 = *args}, device, call);
}

static kbit_status matmul(void *device, const kbit_matmul_args *args, kbit_call *call) {
    call->workspace_wanted = WORKSPACE_BYTES;
    call->kernel = is_wide(args) ? "faulty-wide" : NULL;
    return start(&(task){.run = run_matmul, .args.matmul = *args}, device, call);
}

static kbit_status optimizer_step(void *device, const kbit_optimizer_step_args *args,
                                  kbit_call *call) {
    const size_t bytes = (size_t)args->tensor_count * args->tensor_stride;
    task work = {.run = run_optimizer_step, .args.optimizer_step = *args, .owned = malloc(bytes)};
    if (!work.owned)
        return KBIT_ERROR_MEMORY;
    work.args.optimizer_step.tensors = memcpy(work.owned, args->tensors, bytes);
    return start(&work, device, call);
}

static kbit_status get_device(void *instance, int32_t index, void **device,
                              kbit_device_info *info) {
    const kbit_status status = cpu->get_device(instance, index, device, info);
    info->kind = KBIT_DEVICE_DISCRETE_GPU;
    info->tier_count = 1;
    return status;
}

const kbit_plugin *kbit_plugin_entry(uint32_t abi_major, uint32_t abi_minor) {
    static const kbit_op_table ops = {.struct_size = sizeof ops,
                                      .quantize8 = quantize8,
                                      .matmul = matmul,
                                      .optimizer_step = optimizer_step};
    static kbit_plugin table;
    const kbit_plugin *(*entry)(uint32_t, uint32_t) = NULL;
    const char *path = getenv(CPU_PLUGIN_VARIABLE);
    void *library = path ? dlopen(path, RTLD_NOW) : NULL;
    void *symbol = library ? dlsym(library, "kbit_plugin_entry") : NULL;
    if (!symbol)
        return NULL;
    memcpy((void *)&entry, (const void *)&symbol, sizeof entry);
    cpu = entry(abi_major, abi_minor);
    table = *cpu;
    table.get_device = get_device;
    table.runtime = &deferred_runtime;
    table.ops = &ops;
    return &table;
}
