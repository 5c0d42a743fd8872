#include "tests/check/fixture.h"

#include <math.h>
#include <stdlib.h>

typedef struct allocation {
    struct allocation *next;
    void *device_memory;
    max_align_t host_memory[];
} allocation;

kbit_device *device;
static kbit_context *context;
static allocation *allocations;

void assert_near_at(double got, double want, double slack, const char *what, const char *file,
                    int line) {
    if (fabs(got - want) <= slack)
        return;
    print_error("%s is %.9g, want %.9g within %.3g\n", what, got, want, slack);
    _fail(file, line);
}

int open_device(void **state) {
    (void)state;
    if (kbit_context_create(NULL, &context) || kbit_device_open(context, NULL, &device)) {
        print_error("%s\n", kbit_last_error());
        return -1;
    }
    print_message("on %s\n", kbit_device_id(device));
    return 0;
}

int close_device(void **state) {
    (void)state;
    while (allocations) {
        allocation *next = allocations->next;
        kbit_free(device, allocations->device_memory);
        free(allocations);
        allocations = next;
    }
    kbit_context_destroy(context);
    return 0;
}

void *on_host(int64_t count, size_t element_bytes) {
    allocation *fresh = calloc(1, sizeof *fresh + (size_t)count * element_bytes);
    if (!fresh)
        abort();
    fresh->next = allocations;
    allocations = fresh;
    return fresh->host_memory;
}

void *on_device(int64_t count, size_t element_bytes) {
    const size_t bytes = (size_t)count * element_bytes;
    on_host(0, 0);
    assert_ok(kbit_alloc(device, KBIT_MEMORY_DEVICE, bytes, &allocations->device_memory));
    assert_ok(kbit_fill(device, allocations->device_memory, 0, bytes, NULL));
    return allocations->device_memory;
}

void *upload(const void *bytes, int64_t count, size_t element_bytes) {
    void *memory = on_device(count, element_bytes);
    assert_ok(kbit_upload(device, memory, bytes, (size_t)count * element_bytes, NULL));
    return memory;
}

void *download(const void *memory, int64_t count, size_t element_bytes) {
    void *bytes = on_host(count, element_bytes);
    assert_ok(kbit_download(device, bytes, memory, (size_t)count * element_bytes, NULL));
    return bytes;
}

void *upload_as(element_type type, const double *values, int64_t count) {
    const size_t size = element_size(type);
    char *bytes = on_host(count, size);
    for (int64_t i = 0; i < count; i++)
        element_store(type, bytes + (size_t)i * size, values[i]);
    return upload(bytes, count, size);
}

double *download_as(element_type type, const void *memory, int64_t count) {
    const size_t size = element_size(type);
    const char *bytes = download(memory, count, size);
    double *values = on_host(count, sizeof *values);
    for (int64_t i = 0; i < count; i++)
        values[i] = element_load(type, bytes + (size_t)i * size);
    return values;
}

void *upload_constant(element_type type, double value, int64_t count) {
    double *values = on_host(count, sizeof *values);
    for (int64_t i = 0; i < count; i++)
        values[i] = value;
    return upload_as(type, values, count);
}

const kbit_exec *with_workspace(kbit_op op, const void *args) {
    kbit_plan plan = {.struct_size = sizeof plan};
    kbit_exec *exec = on_host(1, sizeof *exec);
    assert_ok(kbit_query(device, op, args, NULL, &plan));
    *exec = (kbit_exec){.struct_size = sizeof *exec,
                        .workspace = on_device(1, plan.workspace_bytes),
                        .workspace_bytes = plan.workspace_bytes};
    return exec;
}

double relative_error(const double *got, const double *want, int64_t count) {
    double error_squares = 0.0;
    double squares = 0.0;
    for (int64_t i = 0; i < count; i++) {
        error_squares += (got[i] - want[i]) * (got[i] - want[i]);
        squares += want[i] * want[i];
    }
    return sqrt(error_squares / squares);
}
