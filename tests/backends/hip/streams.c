/* The stand-in's streams, events and graphs: lists of commands that run as late as they may. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "tests/backends/hip/stand_in.h"

enum { MOST_STREAMS = 64 };

typedef struct {
    command *commands;
    size_t count, capacity;
} command_list;

typedef struct {
    bool in_use, capturing;
    command_list pending, captured;
    size_t started; /* of the pending commands */
} fake_stream;

typedef struct {
    fake_stream *stream; /* of its last record */
    struct timespec time;
} fake_event;

/* The first is the default stream. */
static fake_stream streams[MOST_STREAMS];

static fake_stream *stream_of(void *handle) {
    fake_stream *stream = handle;
    if (stream && !stream->in_use)
        misuse("the stream %p was destroyed", handle);
    return stream ? stream : &streams[0];
}

static void append(command_list *list, const command *work) {
    if (list->count == list->capacity) {
        list->capacity = 2 * list->capacity + 1;
        command *grown = realloc(list->commands, list->capacity * sizeof *work);
        if (!grown)
            misuse("out of memory");
        list->commands = grown;
    }
    list->commands[list->count++] = *work;
}

hip_error enqueue(void *handle, const command *work) {
    fake_stream *stream = stream_of(handle);
    append(stream->capturing ? &stream->captured : &stream->pending, work);
    return HIP_SUCCESS;
}

static void run_launch(command *work) {
    void *words[sizeof work->params / sizeof(void *)];
    memcpy(words, work->params, work->bytes);
    for (size_t i = 0; i < work->bytes / sizeof *words; i++)
        words[i] = words[i] ? backing_of(words[i]) : NULL;
    execute_kernel(work->target, words, work->number);
}

static void finish(fake_stream *stream) {
    while (stream->started < stream->pending.count) {
        command *work = &stream->pending.commands[stream->started++];
        switch (work->kind) {
        case COMMAND_COPY:
            memcpy(backing_of(work->target), backing_of(work->source), work->bytes);
            break;
        case COMMAND_FILL:
            run_fill(work->target, (int)work->number, work->bytes);
            break;
        case COMMAND_LAUNCH:
            run_launch(work);
            break;
        case COMMAND_RECORD:
            clock_gettime(CLOCK_MONOTONIC, &((fake_event *)work->target)->time);
            break;
        case COMMAND_WAIT:
            finish(work->target);
        }
    }
    stream->started = stream->pending.count = 0;
}

void finish_all_streams(void) {
    for (int i = 0; i < MOST_STREAMS; i++)
        finish(&streams[i]);
}

bool is_any_stream_capturing(void) {
    for (int i = 0; i < MOST_STREAMS; i++)
        if (streams[i].capturing)
            return true;
    return false;
}

hip_error hipStreamCreateWithFlags(void **stream, unsigned flags) {
    LOCKED;
    for (int i = 1; i < MOST_STREAMS && flags == HIP_STREAM_NON_BLOCKING; i++) {
        if (!streams[i].in_use) {
            streams[i].in_use = true;
            *stream = &streams[i];
            return HIP_SUCCESS;
        }
    }
    return fail_with(HIP_ERROR_INVALID_VALUE);
}

hip_error hipStreamDestroy(void *stream) {
    LOCKED;
    finish(stream_of(stream));
    stream_of(stream)->in_use = false;
    return HIP_SUCCESS;
}

hip_error hipStreamSynchronize(void *stream) {
    LOCKED;
    if (stream_of(stream)->capturing)
        return fail_with(HIP_ERROR_CAPTURE_UNSUPPORTED);
    finish(stream_of(stream));
    return HIP_SUCCESS;
}

hip_error hipStreamWaitEvent(void *stream, void *event, unsigned flags) {
    LOCKED;
    fake_stream *other = ((fake_event *)event)->stream;
    if (flags)
        return fail_with(HIP_ERROR_INVALID_VALUE);
    return other ? enqueue(stream, &(command){.kind = COMMAND_WAIT, .target = other}) : HIP_SUCCESS;
}

hip_error hipEventCreate(void **event) {
    *event = calloc(1, sizeof(fake_event));
    return *event ? HIP_SUCCESS : fail_with(HIP_ERROR_OUT_OF_MEMORY);
}

hip_error hipEventDestroy(void *event) {
    LOCKED;
    finish_all_streams();
    free(event);
    return HIP_SUCCESS;
}

hip_error hipEventRecord(void *event, void *stream) {
    LOCKED;
    ((fake_event *)event)->stream = stream_of(stream);
    return enqueue(stream, &(command){.kind = COMMAND_RECORD, .target = event});
}

hip_error hipEventSynchronize(void *event) {
    LOCKED;
    if (((fake_event *)event)->stream)
        finish(((fake_event *)event)->stream);
    return HIP_SUCCESS;
}

hip_error hipEventElapsedTime(float *milliseconds, void *start, void *end) {
    LOCKED;
    const struct timespec from = ((fake_event *)start)->time;
    const struct timespec to = ((fake_event *)end)->time;
    *milliseconds =
        (float)(to.tv_sec - from.tv_sec) * 1e3F + (float)(to.tv_nsec - from.tv_nsec) / 1e6F;
    return HIP_SUCCESS;
}

hip_error hipStreamIsCapturing(void *stream, int *status) {
    LOCKED;
    *status = stream_of(stream)->capturing;
    return HIP_SUCCESS;
}

hip_error hipStreamBeginCapture(void *stream, int mode) {
    LOCKED;
    if (!stream || mode != HIP_CAPTURE_THREAD_LOCAL)
        return fail_with(HIP_ERROR_CAPTURE_UNSUPPORTED);
    stream_of(stream)->capturing = true;
    return HIP_SUCCESS;
}

static hip_error take_commands(command_list *from, void **to) {
    *to = malloc(sizeof *from);
    if (!*to)
        return fail_with(HIP_ERROR_OUT_OF_MEMORY);
    memcpy(*to, from, sizeof *from);
    *from = (command_list){0};
    return HIP_SUCCESS;
}

hip_error hipStreamEndCapture(void *stream, void **graph) {
    LOCKED;
    stream_of(stream)->capturing = false;
    return take_commands(&stream_of(stream)->captured, graph);
}

hip_error hipGraphInstantiate(void **executable, void *graph, void **failed_node, char *log,
                              size_t log_size) {
    (void)failed_node, (void)log, (void)log_size;
    return take_commands(graph, executable);
}

hip_error hipGraphDestroy(void *graph) {
    free(((command_list *)graph)->commands);
    free(graph);
    return HIP_SUCCESS;
}

hip_error hipGraphExecDestroy(void *executable) {
    return hipGraphDestroy(executable);
}

#ifndef STAND_IN_LACKS_A_FUNCTION
hip_error hipGraphLaunch(void *executable, void *stream) {
    LOCKED;
    const command_list *list = executable;
    for (size_t i = 0; i < list->count; i++)
        enqueue(stream, &list->commands[i]);
    return HIP_SUCCESS;
}
#endif
