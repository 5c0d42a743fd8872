/* Device addresses lie in a range that the host can neither read nor write. The bytes are in a twin
 * range, to which every address is moved before the CPU plugin sees it. */
#include "tests/core/plugins/fake.h"

#include <dlfcn.h>
#include <string.h>
#include <sys/mman.h>

enum { RANGE_BYTES = 1 << 30, FUTURE_SLOTS = 8 };

KBIT_EXPORT fake_settings fake_controls;

static const kbit_plugin *cpu;
static const kbit_host *services;
static char *forbidden, *backing;
static size_t used, live;

static int can_reach(void *device, const void *pointer) {
    (void)device;
    return (uintptr_t)pointer - (uintptr_t)forbidden < RANGE_BYTES;
}

static void *real(const void *pointer) {
    return can_reach(NULL, pointer) ? backing + ((const char *)pointer - forbidden)
                                    : (void *)pointer;
}

static kbit_status allocate(void *device, kbit_memory_kind kind, size_t bytes, void **pointer) {
    (void)device;
    if (kind != KBIT_MEMORY_DEVICE)
        return services->fail(KBIT_ERROR_UNSUPPORTED, "the fake has only device memory");
    if (bytes >= RANGE_BYTES - used)
        return services->fail(KBIT_ERROR_MEMORY, "the fake is full");
    *pointer = forbidden + used;
    used += (bytes + KBIT_WORKSPACE_ALIGNMENT - 1) & ~(size_t)(KBIT_WORKSPACE_ALIGNMENT - 1);
    live++;
    return KBIT_OK;
}

static kbit_status release(void *device, kbit_memory_kind kind, void *pointer) {
    (void)device, (void)kind, (void)pointer;
    if (--live == 0)
        used = 0;
    return KBIT_OK;
}

static kbit_status copy(void *device, kbit_copy_kind kind, void *dst, const void *src, size_t bytes,
                        kbit_stream stream) {
    (void)device, (void)stream;
    fake_controls.copies++;
    memcpy(kind == KBIT_COPY_DOWNLOAD ? dst : real(dst), kind == KBIT_COPY_UPLOAD ? src : real(src),
           bytes);
    return KBIT_OK;
}

static kbit_status fill(void *device, void *dst, uint8_t value, size_t bytes, kbit_stream stream) {
    (void)device, (void)stream;
    memset(real(dst), value, bytes);
    return KBIT_OK;
}

static int is_capturing(void *device, kbit_stream stream) {
    (void)device, (void)stream;
    return fake_controls.capturing;
}

static kbit_status synchronize(void *device, kbit_stream stream) {
    return is_capturing(device, stream) ? services->fail(KBIT_ERROR_DEVICE, "capturing") : KBIT_OK;
}

typedef struct {
    void *words[KBIT_STRUCT_CAPACITY / sizeof(void *)];
} any_struct;

static any_struct translate(const void *padded) {
    any_struct moved;
    memcpy(&moved, padded, sizeof moved);
    const size_t known = *(const size_t *)padded / sizeof(void *);
    for (size_t i = 0; i < sizeof moved / sizeof(void *); i++) {
        if (i >= known && moved.words[i])
            fake_controls.saw_dirty_padding = true;
        moved.words[i] = real(moved.words[i]);
    }
    return moved;
}

static bool has_term(kbit_op op, const void *args) {
    return (op == KBIT_OP_MATMUL4 && ((const kbit_matmul4_args *)args)->rank) ||
           (op == KBIT_OP_MATMUL4_BACKWARD && ((const kbit_matmul4_backward_args *)args)->rank);
}

/* Only ops that hold no other pointer to host memory than a weight can be lent. */
static kbit_status begin(kbit_op op, const void *args, kbit_call *call, any_struct moved[3]) {
    if (fake_controls.declines_silently)
        return KBIT_ERROR_UNSUPPORTED;
    if (fake_controls.declines >> op & 1 || (fake_controls.declines_terms && has_term(op, args)))
        return services->fail(KBIT_ERROR_UNSUPPORTED, "the fake dislikes this shape");
    fake_controls.last_call = *call;
    fake_controls.runs += !call->query;
    moved[0] = translate(args);
    moved[1] = translate(call);
    const size_t weight_at = op == KBIT_OP_DEQUANTIZE4 ? offsetof(kbit_dequantize4_args, weight)
                             : op == KBIT_OP_MATMUL4   ? offsetof(kbit_matmul4_args, weight)
                                                       : 0;
    if (weight_at) {
        void **weight = &moved[0].words[weight_at / sizeof(void *)];
        moved[2] = translate(*weight);
        *weight = &moved[2];
    }
    call->kernel = "fake";
    call->workspace_wanted = fake_controls.workspace_wanted;
    return KBIT_OK;
}

#define FORWARD(constant, name)                                                                    \
    static kbit_status name(void *device, const kbit_##name##_args *args, kbit_call *call) {       \
        any_struct moved[3];                                                                       \
        const kbit_status status = begin(KBIT_OP_##constant, args, call, moved);                   \
        return status ? status : cpu->ops->name(device, (void *)&moved[0], (void *)&moved[1]);     \
    }
KBIT_OPS(FORWARD)

static kbit_status create(const kbit_host *host, void **instance, int32_t *device_count) {
    services = host;
    return cpu->create(host, instance, device_count);
}

static kbit_status get_device(void *instance, int32_t index, void **device,
                              kbit_device_info *info) {
    const kbit_status status = cpu->get_device(instance, index, device, info);
    info->kind = fake_controls.host_memory ? KBIT_DEVICE_CPU : KBIT_DEVICE_DISCRETE_GPU;
    return status;
}

static kbit_status prepare(void *device) {
    if (fake_controls.prepares++ < fake_controls.failing_prepares)
        return services->fail(KBIT_ERROR_DEVICE, "the fake is not warm yet");
    return cpu->prepare ? cpu->prepare(device) : KBIT_OK;
}

static kbit_status codebook_create(void *device, const kbit_codebook *codebook, void **state) {
    fake_controls.codebooks++;
    return cpu->codebook_create(device, codebook, state);
}

static void codebook_destroy(void *device, void *state) {
    fake_controls.codebooks--;
    cpu->codebook_destroy(device, state);
}

static bool start(uint32_t abi_major, uint32_t abi_minor) {
    void *library = dlopen(CPU_PLUGIN_PATH, RTLD_NOW);
    void *symbol = library ? dlsym(library, "kbit_plugin_entry") : NULL;
    if (!symbol)
        return false;
    const kbit_plugin *(*entry)(uint32_t, uint32_t);
    memcpy(&entry, &symbol, sizeof entry);
    cpu = entry(abi_major, abi_minor);
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    forbidden = mmap(NULL, RANGE_BYTES, PROT_NONE, flags, -1, 0);
    backing = mmap(NULL, RANGE_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    return forbidden != MAP_FAILED && backing != MAP_FAILED;
}

#define FILL_SLOT(constant, name) .name = fake_controls.ops & OP_BIT(constant) ? (name) : NULL,

const kbit_plugin *kbit_plugin_entry(uint32_t abi_major, uint32_t abi_minor) {
    static const kbit_runtime_table runtime = {
        .struct_size = offsetof(kbit_runtime_table, event_create),
        .alloc = allocate,
        .free = release,
        .copy = copy,
        .fill = fill,
        .can_reach = can_reach,
        .stream_synchronize = synchronize,
        .stream_is_capturing = is_capturing,
    };
    static struct {
        kbit_op_table known;
        uintptr_t future[FUTURE_SLOTS];
    } ops = {.future = {1, 2, 3}};
    static struct {
        kbit_plugin known;
        uintptr_t future[FUTURE_SLOTS];
    } table = {.future = {1, 2, 3}};
    if (!cpu && !start(abi_major, abi_minor))
        return NULL;
    ops.known = (kbit_op_table){.struct_size = sizeof ops.known + (size_t)fake_controls.extra_bytes,
                                KBIT_OPS(FILL_SLOT)};
    table.known = (kbit_plugin){.struct_size = sizeof table,
                                .abi_major = KBIT_ABI_MAJOR,
                                .abi_minor = KBIT_ABI_MINOR + 1,
                                .create = create,
                                .destroy = cpu->destroy,
                                .get_device = get_device,
                                .prepare = prepare,
                                .codebook_create = codebook_create,
                                .codebook_destroy = codebook_destroy,
                                .runtime = fake_controls.host_memory ? NULL : &runtime,
                                .ops = &ops.known,
                                .understood_minor = fake_controls.understood_minor,
                                .priority = fake_controls.priority};
    return &table.known;
}
