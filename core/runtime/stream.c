/* Streams, events and graphs. Where a plugin has no events, one waits and reads the clock. */
#include <stdlib.h>

#include "core/os/os.h"
#include "core/runtime/device.h"

struct kbit_event {
    kbit_device *device;
    void *state;
    bool by_clock;
    bool recorded;
    double seconds;
};

struct kbit_graph {
    kbit_device *device;
    void *state;
};

kbit_status kbit_stream_create(kbit_device *device, kbit_stream *stream) {
    REQUIRE(stream);
    *stream = NULL;
    TRY(kbit_device_prepare(device));
    return device->runtime.stream_create ? device->runtime.stream_create(device->state, stream)
                                         : KBIT_OK;
}

void kbit_stream_destroy(kbit_device *device, kbit_stream stream) {
    if (device && stream && device->runtime.stream_destroy)
        device->runtime.stream_destroy(device->state, stream);
}

kbit_status kbit_stream_synchronize(kbit_device *device, kbit_stream stream) {
    TRY(device_prepare_for(device, stream));
    return device->runtime.stream_synchronize(device->state, stream);
}

kbit_status kbit_stream_wait(kbit_device *device, kbit_stream stream, kbit_event *event) {
    REQUIRE(event);
    TRY(device_prepare_for(device, stream));
    if (event->recorded && !event->by_clock && event->device == device &&
        device->runtime.stream_wait)
        return device->runtime.stream_wait(device->state, stream, event->state);
    return kbit_event_synchronize(event);
}

kbit_status kbit_event_create(kbit_device *device, kbit_event **event) {
    REQUIRE(event);
    *event = NULL;
    TRY(kbit_device_prepare(device));
    kbit_event *made = calloc(1, sizeof *made);
    if (!made)
        return OUT_OF_MEMORY();
    const kbit_runtime_table *runtime = &device->runtime;
    made->device = device;
    made->by_clock =
        !runtime->event_create || !runtime->event_record || !runtime->event_synchronize;
    const kbit_status status =
        made->by_clock ? KBIT_OK : runtime->event_create(device->state, &made->state);
    if (status == KBIT_OK)
        *event = made;
    else
        free(made);
    return status;
}

void kbit_event_destroy(kbit_event *event) {
    if (event && !event->by_clock && event->device->runtime.event_destroy)
        event->device->runtime.event_destroy(event->device->state, event->state);
    free(event);
}

kbit_status kbit_event_record(kbit_event *event, kbit_stream stream) {
    REQUIRE(event);
    const kbit_device *device = event->device;
    if (event->by_clock) {
        TRY(device->runtime.stream_synchronize(device->state, stream));
        event->seconds = os_seconds();
    } else {
        TRY(device->runtime.event_record(device->state, event->state, stream));
    }
    event->recorded = true;
    return KBIT_OK;
}

kbit_status kbit_event_synchronize(kbit_event *event) {
    REQUIRE(event);
    if (event->by_clock || !event->recorded)
        return KBIT_OK;
    return event->device->runtime.event_synchronize(event->device->state, event->state);
}

kbit_status kbit_event_elapsed(kbit_event *start, kbit_event *end, double *seconds) {
    REQUIRE(start);
    REQUIRE(end);
    REQUIRE(seconds);
    const kbit_device *device = end->device;
    if (start->device != device)
        return REFUSE("kbit_event_elapsed: start is on %s and end on %s; use events of one device",
                      start->device->id, device->id);
    if (!start->recorded || !end->recorded)
        return REFUSE("kbit_event_elapsed: %s was never recorded; call kbit_event_record first",
                      start->recorded ? "end" : "start");
    if (end->by_clock) {
        *seconds = end->seconds - start->seconds;
        return KBIT_OK;
    }
    if (!device->runtime.event_elapsed)
        return FAIL(KBIT_ERROR_UNSUPPORTED, "%s cannot time events", device->id);
    TRY(kbit_event_synchronize(end));
    return device->runtime.event_elapsed(device->state, start->state, end->state, seconds);
}

static kbit_status check_capture(kbit_device *device, kbit_stream stream) {
    TRY(device_prepare_for(device, stream));
    const kbit_runtime_table *runtime = &device->runtime;
    if (!runtime->graph_begin || !runtime->graph_end || !runtime->graph_launch)
        return FAIL(KBIT_ERROR_UNSUPPORTED, "%s has no graphs; run the ops directly", device->id);
    if (!stream)
        return REFUSE("stream is NULL; capture one from kbit_stream_create");
    return KBIT_OK;
}

kbit_status kbit_graph_begin(kbit_device *device, kbit_stream stream) {
    TRY(check_capture(device, stream));
    return device->runtime.graph_begin(device->state, stream);
}

kbit_status kbit_graph_end(kbit_device *device, kbit_stream stream, kbit_graph **graph) {
    REQUIRE(graph);
    *graph = NULL;
    TRY(check_capture(device, stream));
    kbit_graph *made = calloc(1, sizeof *made);
    if (!made)
        return OUT_OF_MEMORY();
    made->device = device;
    const kbit_status status = device->runtime.graph_end(device->state, stream, &made->state);
    if (status == KBIT_OK)
        *graph = made;
    else
        free(made);
    return status;
}

kbit_status kbit_graph_launch(kbit_graph *graph, kbit_stream stream) {
    REQUIRE(graph);
    return graph->device->runtime.graph_launch(graph->device->state, graph->state, stream);
}

void kbit_graph_destroy(kbit_graph *graph) {
    if (graph && graph->device->runtime.graph_destroy)
        graph->device->runtime.graph_destroy(graph->device->state, graph->state);
    free(graph);
}
