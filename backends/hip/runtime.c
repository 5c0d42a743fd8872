/* Memory, streams, events and graphs on the HIP runtime. */
#include "backends/hip/device.h"

/* Makes one call with the device current, and returns its status. `hip` names the runtime. */
#define RETURN_ON_DEVICE(state, action, call)                                                      \
    const hip_api *hip = ((const hip_device *)(state))->api;                                       \
    const int previous = hip_enter(state);                                                         \
    const hip_error error = (call);                                                                \
    hip_leave(state, previous);                                                                    \
    return hip_check(state, error, action)

/* For a destructor, which has nobody to tell. */
#define DO_ON_DEVICE(state, call)                                                                  \
    const hip_api *hip = ((const hip_device *)(state))->api;                                       \
    const int previous = hip_enter(state);                                                         \
    hip_forget(hip, call);                                                                         \
    hip_leave(state, previous)

/* On an APU, device memory may stop at the firmware's carve-out. The rest of the pool is the same
 * RAM, and comes as host memory. */
static hip_error allocate_kind(const hip_api *hip, bool unified, kbit_memory_kind kind,
                               size_t bytes, void **pointer) {
    if (kind == KBIT_MEMORY_PAGED)
        return hip->hipMallocManaged(pointer, bytes, HIP_ATTACH_GLOBAL);
    if (kind == KBIT_MEMORY_DEVICE) {
        const hip_error error = hip_forget(hip, hip->hipMalloc(pointer, bytes));
        if (error != HIP_ERROR_OUT_OF_MEMORY || !unified)
            return error;
    }
    return hip->hipHostMalloc(pointer, bytes, HIP_HOST_PORTABLE | HIP_HOST_MAPPED);
}

static kbit_status allocate(void *device, kbit_memory_kind kind, size_t bytes, void **pointer) {
    RETURN_ON_DEVICE(device, "allocate memory",
                     allocate_kind(hip, ((hip_device *)device)->unified, kind, bytes, pointer));
}

static hip_error release_kind(const hip_api *hip, kbit_memory_kind kind, void *pointer) {
    int ordinal;
    const bool on_host =
        kind != KBIT_MEMORY_PAGED && hip_locate(hip, pointer, &ordinal) == HIP_PLACE_HOST;
    return on_host ? hip->hipHostFree(pointer) : hip->hipFree(pointer);
}

static kbit_status release(void *device, kbit_memory_kind kind, void *pointer) {
    RETURN_ON_DEVICE(device, "free memory", release_kind(hip, kind, pointer));
}

/* HIP may pin ordinary memory and read it later, so an upload waits too. */
static hip_error copy_in_order(const hip_api *hip, kbit_copy_kind kind, void *dst, const void *src,
                               size_t bytes, kbit_stream stream) {
    const hip_error error = hip->hipMemcpyAsync(dst, src, bytes, HIP_COPY_BY_ADDRESS, stream);
    if (error != HIP_SUCCESS || kind == KBIT_COPY_ON_DEVICE)
        return error;
    return hip->hipStreamSynchronize(stream);
}

static kbit_status copy(void *device, kbit_copy_kind kind, void *dst, const void *src, size_t bytes,
                        kbit_stream stream) {
    RETURN_ON_DEVICE(device, "copy memory", copy_in_order(hip, kind, dst, src, bytes, stream));
}

static kbit_status fill(void *device, void *dst, uint8_t value, size_t bytes, kbit_stream stream) {
    RETURN_ON_DEVICE(device, "fill memory", hip->hipMemsetAsync(dst, value, bytes, stream));
}

/* It is only a hint, which memory that is not paged and systems without HMM refuse. */
static hip_error as_hint(const hip_api *hip, hip_error error) {
    hip_forget(hip, error);
    const bool refused = error == HIP_ERROR_INVALID_VALUE || error == HIP_ERROR_INVALID_DEVICE ||
                         error == HIP_ERROR_NOT_SUPPORTED;
    return refused ? HIP_SUCCESS : error;
}

static kbit_status prefetch(void *device, const void *pointer, size_t bytes, kbit_memory_kind to,
                            kbit_stream stream) {
    const int place = to == KBIT_MEMORY_HOST ? HIP_CPU_DEVICE : ((hip_device *)device)->ordinal;
    RETURN_ON_DEVICE(device, "prefetch memory",
                     as_hint(hip, hip->hipMemPrefetchAsync(pointer, bytes, place, stream)));
}

static int can_reach(void *state, const void *pointer) {
    const hip_device *device = state;
    int ordinal = -1;
    const hip_place place = hip_locate(device->api, pointer, &ordinal);
    return place == HIP_PLACE_DEVICE ? ordinal == device->ordinal : place != HIP_PLACE_UNKNOWN;
}

static kbit_status stream_create(void *device, kbit_stream *stream) {
    RETURN_ON_DEVICE(device, "create a stream",
                     hip->hipStreamCreateWithFlags(stream, HIP_STREAM_NON_BLOCKING));
}

static void stream_destroy(void *device, kbit_stream stream) {
    DO_ON_DEVICE(device, hip->hipStreamDestroy(stream));
}

static kbit_status stream_synchronize(void *device, kbit_stream stream) {
    RETURN_ON_DEVICE(device, "finish a stream's work", hip->hipStreamSynchronize(stream));
}

static kbit_status stream_wait(void *device, kbit_stream stream, void *event) {
    RETURN_ON_DEVICE(device, "wait for an event", hip->hipStreamWaitEvent(stream, event, 0));
}

static int stream_is_capturing(void *device, kbit_stream stream) {
    const hip_api *hip = ((hip_device *)device)->api;
    int status = 0;
    const hip_error error = hip_forget(hip, hip->hipStreamIsCapturing(stream, &status));
    return error == HIP_SUCCESS ? status != 0 : error == HIP_ERROR_CAPTURE_IMPLICIT;
}

static kbit_status event_create(void *device, void **event) {
    RETURN_ON_DEVICE(device, "create an event", hip->hipEventCreate(event));
}

static void event_destroy(void *device, void *event) {
    DO_ON_DEVICE(device, hip->hipEventDestroy(event));
}

static kbit_status event_record(void *device, void *event, kbit_stream stream) {
    RETURN_ON_DEVICE(device, "record an event", hip->hipEventRecord(event, stream));
}

static kbit_status event_synchronize(void *device, void *event) {
    RETURN_ON_DEVICE(device, "wait for an event", hip->hipEventSynchronize(event));
}

static hip_error time_between(const hip_api *hip, void *start, void *end, double *seconds) {
    float milliseconds = 0;
    hip_error error = hip->hipEventSynchronize(end);
    if (error == HIP_SUCCESS)
        error = hip->hipEventElapsedTime(&milliseconds, start, end);
    *seconds = milliseconds * 1e-3;
    return error;
}

static kbit_status event_elapsed(void *device, void *start, void *end, double *seconds) {
    RETURN_ON_DEVICE(device, "time two events", time_between(hip, start, end, seconds));
}

/* Early runtimes are not trusted to record the launch of a kernel from a module. */
#define MODULE_CAPTURE_VERSION HIP_VERSION_OF(5, 6)

static kbit_status graph_begin(void *device, kbit_stream stream) {
    const hip_device *amd = device;
    if (amd->api->version < MODULE_CAPTURE_VERSION)
        return amd->gpu.host->fail(KBIT_ERROR_UNSUPPORTED, "%s: graphs need HIP 5.6 or later",
                                   amd->id);
    RETURN_ON_DEVICE(device, "begin a graph",
                     hip->hipStreamBeginCapture(stream, HIP_CAPTURE_THREAD_LOCAL));
}

static hip_error end_capture(const hip_api *hip, kbit_stream stream, void **executable) {
    void *graph = NULL;
    hip_error error = hip->hipStreamEndCapture(stream, &graph);
    if (error == HIP_SUCCESS) {
        error = hip->hipGraphInstantiate(executable, graph, NULL, NULL, 0);
        hip->hipGraphDestroy(graph);
    }
    return error;
}

static kbit_status graph_end(void *device, kbit_stream stream, void **graph) {
    RETURN_ON_DEVICE(device, "end a graph", end_capture(hip, stream, graph));
}

static kbit_status graph_launch(void *device, void *graph, kbit_stream stream) {
    RETURN_ON_DEVICE(device, "launch a graph", hip->hipGraphLaunch(graph, stream));
}

static void graph_destroy(void *device, void *graph) {
    DO_ON_DEVICE(device, hip->hipGraphExecDestroy(graph));
}

const kbit_runtime_table hip_runtime = {
    .struct_size = sizeof hip_runtime,
    .alloc = allocate,
    .free = release,
    .copy = copy,
    .fill = fill,
    .prefetch = prefetch,
    .can_reach = can_reach,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_synchronize = stream_synchronize,
    .stream_wait = stream_wait,
    .stream_is_capturing = stream_is_capturing,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .event_record = event_record,
    .event_synchronize = event_synchronize,
    .event_elapsed = event_elapsed,
    .graph_begin = graph_begin,
    .graph_end = graph_end,
    .graph_launch = graph_launch,
    .graph_destroy = graph_destroy,
};
