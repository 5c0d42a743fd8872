/* Memory, streams, events and graphs, so that a program needs no vendor header. Ops accept memory
 * and streams from the vendor's runtime just as well. On a CPU device all work is done before its
 * call returns. */
#ifndef KBIT_MEMORY_H
#define KBIT_MEMORY_H

#include "kbit/context.h"

KBIT_BEGIN_DECLS

/* The backend's own stream, such as a cudaStream_t; for xpu see adopt.h. NULL is the default
 * stream. */
typedef void *kbit_stream;
typedef struct kbit_event kbit_event;
typedef struct kbit_graph kbit_graph;

typedef enum kbit_memory_kind {
    KBIT_MEMORY_DEVICE = 0,
    KBIT_MEMORY_HOST = 1,  /* host memory that the device can use without a copy */
    KBIT_MEMORY_PAGED = 2, /* moves between host and device on demand */
} kbit_memory_kind;

/* Aligned to at least 64 bytes, and not cleared. Zero bytes give NULL. */
KBIT_API kbit_status kbit_alloc(kbit_device *device, kbit_memory_kind kind, size_t bytes,
                                void **pointer);

/* Frees what kbit_alloc gave for this device, once its pending work is done. NULL is ignored. */
KBIT_API kbit_status kbit_free(kbit_device *device, void *pointer);

/* Host to device, in stream order. `src` may be reused as soon as the call returns. */
KBIT_API kbit_status kbit_upload(kbit_device *device, void *dst, const void *src, size_t bytes,
                                 kbit_stream stream);

/* Device to host, in stream order. `dst` is filled when the call returns. */
KBIT_API kbit_status kbit_download(kbit_device *device, void *dst, const void *src, size_t bytes,
                                   kbit_stream stream);

/* Enqueues a copy between buffers that the device can use. They must not overlap. */
KBIT_API kbit_status kbit_copy(kbit_device *device, void *dst, const void *src, size_t bytes,
                               kbit_stream stream);

/* Enqueues setting every byte to `value`. */
KBIT_API kbit_status kbit_fill(kbit_device *device, void *dst, uint8_t value, size_t bytes,
                               kbit_stream stream);

/* Enqueues moving paged memory to KBIT_MEMORY_DEVICE or KBIT_MEMORY_HOST. It is only a hint. */
KBIT_API kbit_status kbit_prefetch(kbit_device *device, const void *pointer, size_t bytes,
                                   kbit_memory_kind to, kbit_stream stream);

/* The new stream is not ordered with any other. A device without streams gives NULL. */
KBIT_API kbit_status kbit_stream_create(kbit_device *device, kbit_stream *stream);
KBIT_API void kbit_stream_destroy(kbit_device *device, kbit_stream stream);
KBIT_API kbit_status kbit_stream_synchronize(kbit_device *device, kbit_stream stream);

/* Later work on `stream` waits for the event's last record. */
KBIT_API kbit_status kbit_stream_wait(kbit_device *device, kbit_stream stream, kbit_event *event);

/* An event marks a point in a stream. Use one from one thread at a time. */
KBIT_API kbit_status kbit_event_create(kbit_device *device, kbit_event **event);
KBIT_API void kbit_event_destroy(kbit_event *event);
KBIT_API kbit_status kbit_event_record(kbit_event *event, kbit_stream stream);
KBIT_API kbit_status kbit_event_synchronize(kbit_event *event);

/* Waits for `end`, then gives the time between the two records. */
KBIT_API kbit_status kbit_event_elapsed(kbit_event *start, kbit_event *end, double *seconds);

/* Between begin and end, what this thread enqueues on `stream` is recorded instead of run. The
 * stream must come from kbit_stream_create. KBIT_ERROR_UNSUPPORTED where a backend has no graphs.
 */
KBIT_API kbit_status kbit_graph_begin(kbit_device *device, kbit_stream stream);
KBIT_API kbit_status kbit_graph_end(kbit_device *device, kbit_stream stream, kbit_graph **graph);
KBIT_API kbit_status kbit_graph_launch(kbit_graph *graph, kbit_stream stream);
KBIT_API void kbit_graph_destroy(kbit_graph *graph);

KBIT_END_DECLS

#endif
