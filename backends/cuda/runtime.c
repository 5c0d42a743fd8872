/* Memory, streams, events and graphs on the CUDA runtime. */
#include "backends/cuda/device.h"

/* Runs one call of the runtime with the device current, and leaves its result in `error`. */
#define ON_DEVICE(device, call)                                                                    \
    CUcontext previous = cuda_enter(device);                                                       \
    const cudaError_t error = (call);                                                              \
    cuda_leave(device, previous)

#define RETURN_ON_DEVICE(device, action, call)                                                     \
    ON_DEVICE(device, call);                                                                       \
    return cuda_check(device, error, action)

static cudaError_t allocate_kind(kbit_memory_kind kind, size_t bytes, void **pointer) {
    if (kind == KBIT_MEMORY_HOST)
        return cudaHostAlloc(pointer, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
    if (kind == KBIT_MEMORY_PAGED)
        return cudaMallocManaged(pointer, bytes, cudaMemAttachGlobal);
    return cudaMalloc(pointer, bytes);
}

static kbit_status allocate(void *device, kbit_memory_kind kind, size_t bytes, void **pointer) {
    RETURN_ON_DEVICE(device, "allocate memory", allocate_kind(kind, bytes, pointer));
}

static kbit_status release(void *device, kbit_memory_kind kind, void *pointer) {
    RETURN_ON_DEVICE(device, "free memory",
                     kind == KBIT_MEMORY_HOST ? cudaFreeHost(pointer) : cudaFree(pointer));
}

static enum cudaMemoryType memory_type(const void *pointer, int *ordinal) {
    struct cudaPointerAttributes attributes;
    if (cudaPointerGetAttributes(&attributes, pointer) != cudaSuccess)
        return cudaMemoryTypeUnregistered;
    *ordinal = attributes.device;
    return attributes.type;
}

static cudaError_t copy_in_order(kbit_copy_kind kind, void *dst, const void *src, size_t bytes,
                                 cudaStream_t stream) {
    const cudaError_t error = cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDefault, stream);
    if (error != cudaSuccess || kind == KBIT_COPY_ON_DEVICE)
        return error;
    /* The driver has already staged a source in ordinary memory, if it goes to device memory. */
    int ordinal = 0;
    if (kind == KBIT_COPY_UPLOAD && memory_type(src, &ordinal) == cudaMemoryTypeUnregistered &&
        memory_type(dst, &ordinal) == cudaMemoryTypeDevice)
        return cudaSuccess;
    return cudaStreamSynchronize(stream);
}

static kbit_status copy(void *device, kbit_copy_kind kind, void *dst, const void *src, size_t bytes,
                        kbit_stream stream) {
    RETURN_ON_DEVICE(device, "copy memory",
                     copy_in_order(kind, dst, src, bytes, cuda_stream(device, stream)));
}

static kbit_status fill(void *device, void *dst, uint8_t value, size_t bytes, kbit_stream stream) {
    RETURN_ON_DEVICE(device, "fill memory",
                     cudaMemsetAsync(dst, value, bytes, cuda_stream(device, stream)));
}

static kbit_status prefetch(void *device, const void *pointer, size_t bytes, kbit_memory_kind to,
                            kbit_stream stream) {
    const cuda_device *cuda = device;
    const struct cudaMemLocation location = {
        .type = to == KBIT_MEMORY_HOST ? cudaMemLocationTypeHost : cudaMemLocationTypeDevice,
        .id = cuda->ordinal,
    };
    ON_DEVICE(device, cudaMemPrefetchAsync(pointer, bytes, location, 0, stream));
    /* It is only a hint, which memory that is not paged and some systems refuse. */
    if (error == cudaErrorInvalidValue || error == cudaErrorInvalidDevice)
        return KBIT_OK;
    return cuda_check(device, error, "prefetch memory");
}

static int can_reach(void *device, const void *pointer) {
    const cuda_device *cuda = device;
    int ordinal = -1;
    CUcontext previous = cuda_enter(cuda);
    const enum cudaMemoryType type = memory_type(pointer, &ordinal);
    cuda_leave(cuda, previous);
    return type == cudaMemoryTypeDevice ? ordinal == cuda->ordinal
                                        : type != cudaMemoryTypeUnregistered;
}

static kbit_status stream_create(void *device, kbit_stream *stream) {
    RETURN_ON_DEVICE(device, "create a stream",
                     cudaStreamCreateWithFlags((cudaStream_t *)stream, cudaStreamNonBlocking));
}

static void stream_destroy(void *device, kbit_stream stream) {
    ON_DEVICE(device, cudaStreamDestroy(stream));
    (void)error;
}

static kbit_status stream_synchronize(void *device, kbit_stream stream) {
    RETURN_ON_DEVICE(device, "finish a stream's work",
                     cudaStreamSynchronize(cuda_stream(device, stream)));
}

static kbit_status stream_wait(void *device, kbit_stream stream, void *event) {
    RETURN_ON_DEVICE(device, "wait for an event", cudaStreamWaitEvent(stream, event, 0));
}

/* Asks the driver, since the runtime would start a context to answer. */
static int stream_is_capturing(void *device, kbit_stream stream) {
    const cuda_device *cuda = device;
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    return cuda->driver.is_capturing(stream, &status) == CUDA_SUCCESS &&
           status != CU_STREAM_CAPTURE_STATUS_NONE;
}

static kbit_status event_create(void *device, void **event) {
    RETURN_ON_DEVICE(device, "create an event", cudaEventCreate((cudaEvent_t *)event));
}

static void event_destroy(void *device, void *event) {
    ON_DEVICE(device, cudaEventDestroy(event));
    (void)error;
}

static kbit_status event_record(void *device, void *event, kbit_stream stream) {
    RETURN_ON_DEVICE(device, "record an event", cudaEventRecord(event, stream));
}

static kbit_status event_synchronize(void *device, void *event) {
    RETURN_ON_DEVICE(device, "wait for an event", cudaEventSynchronize(event));
}

static kbit_status event_elapsed(void *device, void *start, void *end, double *seconds) {
    const kbit_status status = event_synchronize(device, end);
    if (status != KBIT_OK)
        return status;
    float milliseconds = 0;
    ON_DEVICE(device, cudaEventElapsedTime(&milliseconds, start, end));
    *seconds = milliseconds * 1e-3;
    return cuda_check(device, error, "time two events");
}

static kbit_status graph_begin(void *device, kbit_stream stream) {
    RETURN_ON_DEVICE(device, "begin a graph",
                     cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
}

static cudaError_t end_capture(cudaStream_t stream, cudaGraphExec_t *executable) {
    cudaGraph_t graph = NULL;
    cudaError_t error = cudaStreamEndCapture(stream, &graph);
    if (error == cudaSuccess) {
        error = cudaGraphInstantiate(executable, graph, 0);
        cudaGraphDestroy(graph);
    }
    return error;
}

static kbit_status graph_end(void *device, kbit_stream stream, void **graph) {
    RETURN_ON_DEVICE(device, "end a graph", end_capture(stream, (cudaGraphExec_t *)graph));
}

static kbit_status graph_launch(void *device, void *graph, kbit_stream stream) {
    RETURN_ON_DEVICE(device, "launch a graph", cudaGraphLaunch(graph, stream));
}

static void graph_destroy(void *device, void *graph) {
    ON_DEVICE(device, cudaGraphExecDestroy(graph));
    (void)error;
}

const kbit_runtime_table cuda_runtime = {
    .struct_size = sizeof cuda_runtime,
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
