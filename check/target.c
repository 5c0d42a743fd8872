#include "check/suite.h"

enum { ARENA_GRANULE = 4 << 20 };

static bool can_capture(const target *t) {
    kbit_graph *graph = NULL;
    if (!t->side_stream || kbit_graph_begin(t->device, t->side_stream) == KBIT_ERROR_UNSUPPORTED)
        return false;
    if (kbit_graph_end(t->device, t->side_stream, &graph) == KBIT_OK)
        kbit_graph_destroy(graph);
    return true;
}

static kbit_status create_codebooks(target *t) {
    kbit_status status = KBIT_OK;
    for (book_id id = 0; id < BOOK_COUNT && !status; id++) {
        const book *values = book_get(id);
        status =
            values->standard
                ? kbit_codebook_standard(t->device, values->standard, &t->codebooks[id])
                : kbit_codebook_create(t->device, values->values, values->size, &t->codebooks[id]);
    }
    return status;
}

kbit_status target_open(target *t, const kbit_context_options *base, const char *device,
                        const char *tier) {
    kbit_context_options options = *base;
    kbit_device_info info = {.struct_size = sizeof info};
    options.struct_size = sizeof options;
    options.kernels = tier;
    options.activations = KBIT_ACTIVATIONS_FLOAT; /* each case decides for itself */
    snprintf(t->tier, sizeof t->tier, "%s", tier);
    kbit_status status = kbit_context_create(&options, &t->context);
    if (!status)
        status = kbit_device_open(t->context, device, &t->device);
    if (!status)
        status = kbit_device_prepare(t->device);
    if (!status)
        status = kbit_device_get_info(t->device, &info);
    if (!status)
        status = create_codebooks(t);
    if (!status)
        status = kbit_stream_create(t->device, &t->side_stream);
    if (status)
        return status;
    t->is_cpu = info.kind == KBIT_DEVICE_CPU;
    t->has_graphs = can_capture(t);
    t->has_paged_memory = !t->is_cpu && target_reserve(t, ARENA_PAGED, 1) != KBIT_ERROR_UNSUPPORTED;
    return KBIT_OK;
}

void target_close(target *t) {
    if (t->device) {
        for (int i = 0; i < ARENA_COUNT; i++)
            kbit_free(t->device, t->arenas[i].memory);
        for (int i = 0; i < BOOK_COUNT; i++)
            if (t->codebooks[i])
                kbit_codebook_destroy(t->codebooks[i]);
        if (t->side_stream)
            kbit_stream_destroy(t->device, t->side_stream);
    }
    if (t->context)
        kbit_context_destroy(t->context);
    *t = (target){0};
}

kbit_status target_reserve(target *t, arena_id id, size_t bytes) {
    arena *a = &t->arenas[id];
    if (bytes <= a->bytes)
        return KBIT_OK;
    kbit_free(t->device, a->memory);
    *a = (arena){0};
    bytes = (bytes / ARENA_GRANULE + 1) * ARENA_GRANULE;
    void *memory = NULL;
    const kbit_status status = kbit_alloc(
        t->device, id == ARENA_PAGED ? KBIT_MEMORY_PAGED : KBIT_MEMORY_DEVICE, bytes, &memory);
    if (!status)
        *a = (arena){memory, bytes};
    return status;
}

void target_bind_codebooks(const target *t, const check_case *c) {
    for (int i = 0; i < c->codebook_count; i++)
        *c->codebooks[i].slot = t->codebooks[c->codebooks[i].id];
}
