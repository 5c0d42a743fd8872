/* Lists, queues, events and fences. A queue is an immediate list, and a fence is an event. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "tests/backends/xpu/standin.h"

enum { COMPUTE_ORDINAL = 1, QUEUE_FLAG_IN_ORDER = 1 << 1 };

typedef enum { BARRIER, COPY, FILL, LAUNCH, TIMESTAMP } command_kind;

typedef struct command {
    struct command *next;
    command_kind kind;
    void *dst;
    const void *src;
    size_t bytes;
    uint8_t value;
    launch *launch;
    ze_event_handle_t signal, wait;  /* only of a barrier */
    ze_command_list_handle_t source; /* a closed list, which is in use until this has run */
} command;

struct _ze_command_list_handle_t {
    ze_context_handle_t context;
    command *first, *last;
    bool immediate, in_order, closed, running;
    int executions;
};

struct _ze_event_pool_handle_t {
    ze_context_handle_t context;
};

struct _ze_event_handle_t {
    ze_command_list_handle_t signaller; /* the immediate list where its signal is pending */
    int waiters;
    bool signalled;
};

/* It wraps a tenth of a second after its first use. */
static uint64_t ticks(void) {
    static double start;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    const double seconds = (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
    start = start > 0 ? start : seconds;
    return ((uint64_t)((seconds - start) * TICKS_PER_SECOND) - TICKS_PER_SECOND / 10) &
           (((uint64_t)1 << TIMESTAMP_BITS) - 1);
}

static void run_until(ze_event_handle_t event);

static void run(ze_context_handle_t context, const command *work) {
    const ze_memory_type_t target = memory_open(context, work->dst);
    memory_open(context, work->src);
    require(target != ZE_MEMORY_TYPE_UNKNOWN || (work->kind != FILL && work->kind != TIMESTAMP),
            "memory outlives the commands that write it");
    if (work->kind == COPY)
        memcpy(work->dst, work->src, work->bytes);
    else if (work->kind == FILL)
        memory_fill(work->dst, work->value, work->bytes);
    else if (work->kind == TIMESTAMP)
        *(uint64_t *)work->dst = ticks();
    else if (work->kind == LAUNCH)
        launch_run(work->launch);
    if (work->wait) {
        run_until(work->wait);
        work->wait->waiters--;
    }
    if (work->signal)
        *work->signal = (struct _ze_event_handle_t){NULL, work->signal->waiters, true};
    if (work->source)
        work->source->executions--;
}

/* Takes the last command before the next barrier, unless the list is in order. */
static command *take_next(ze_command_list_handle_t list) {
    command **link = &list->first;
    while (!list->in_order && (*link)->kind != BARRIER && (*link)->next &&
           (*link)->next->kind != BARRIER)
        link = &(*link)->next;
    command *taken = *link;
    *link = taken->next;
    return taken;
}

static void run_until(ze_event_handle_t event) {
    while (!event->signalled) {
        ze_command_list_handle_t list = event->signaller;
        require(list && !list->running, "an event that is awaited can be signalled");
        command *work = take_next(list);
        list->running = true;
        run(list->context, work);
        list->running = false;
        free(work->launch);
        free(work);
    }
}

static void push(ze_command_list_handle_t list, command work) {
    require(!list->closed, "a closed list takes no commands");
    if (list->immediate && work.signal) {
        require(!work.signal->signalled && !work.signal->signaller, "an event is reset before use");
        work.signal->signaller = list;
    }
    if (list->immediate && work.wait)
        work.wait->waiters++;
    command *added = zeroed(sizeof work);
    *added = work;
    added->next = NULL;
    *(list->first ? &list->last->next : &list->first) = added;
    list->last = added;
}

static ze_result_t append(ze_command_list_handle_t list, command work, ze_event_handle_t signal,
                          uint32_t wait_count, ze_event_handle_t *waits) {
    LOCKED;
    if (has_fault("lost")) {
        free(work.launch);
        return ZE_RESULT_ERROR_DEVICE_LOST;
    }
    for (uint32_t i = 0; i < wait_count; i++)
        push(list, (command){.kind = BARRIER, .wait = waits[i]});
    push(list, work);
    if (signal)
        push(list, (command){.kind = BARRIER, .signal = signal});
    return ZE_RESULT_SUCCESS;
}

#define EVENTS ze_event_handle_t signal, uint32_t wait_count, ze_event_handle_t *waits
#define APPEND(...) append(list, (command){.kind = __VA_ARGS__}, signal, wait_count, waits)

static ze_result_t append_barrier(ze_command_list_handle_t list, EVENTS) {
    return APPEND(BARRIER);
}

static ze_result_t append_wait(ze_command_list_handle_t list, uint32_t count,
                               ze_event_handle_t *events) {
    return append_barrier(list, NULL, count, events);
}

static ze_result_t append_copy(ze_command_list_handle_t list, void *dst, const void *src,
                               size_t bytes, EVENTS) {
    return APPEND(COPY, .dst = dst, .src = src, .bytes = bytes);
}

static ze_result_t append_fill(ze_command_list_handle_t list, void *dst, const void *pattern,
                               size_t pattern_bytes, size_t bytes, EVENTS) {
    require(pattern_bytes == 1, "a pattern is one byte");
    return APPEND(FILL, .dst = dst, .value = *(const uint8_t *)pattern, .bytes = bytes);
}

static ze_result_t append_timestamp(ze_command_list_handle_t list, uint64_t *dst, EVENTS) {
    return APPEND(TIMESTAMP, .dst = dst);
}

static ze_result_t append_launch(ze_command_list_handle_t list, ze_kernel_handle_t kernel,
                                 const ze_group_count_t *groups, EVENTS) {
    require(groups->groupCountX && groups->groupCountY == 1 && groups->groupCountZ == 1,
            "a launch has groups in one dimension");
    return APPEND(LAUNCH, .launch = launch_capture(kernel, list->context, groups->groupCountX));
}

static ze_result_t append_prefetch(ze_command_list_handle_t list, const void *pointer,
                                   size_t bytes) {
    LOCKED;
    require(memory_open(list->context, pointer) == ZE_MEMORY_TYPE_SHARED,
            "only shared memory is prefetched");
    return ZE_RESULT_SUCCESS;
}

static ze_command_list_handle_t new_list(ze_context_handle_t context, uint32_t ordinal) {
    LOCKED;
    require(ordinal == COMPUTE_ORDINAL, "a list belongs to the group that computes");
    ze_command_list_handle_t list = zeroed(sizeof *list);
    list->context = context;
    context->children++;
    return list;
}

static ze_result_t create_list(ze_context_handle_t context, ze_device_handle_t device,
                               const ze_command_list_desc_t *description,
                               ze_command_list_handle_t *list) {
    *list = new_list(context, description->commandQueueGroupOrdinal);
    return ZE_RESULT_SUCCESS;
}

/* An old driver ignores the flag that it does not know. */
static ze_result_t create_immediate(ze_context_handle_t context, ze_device_handle_t device,
                                    const ze_command_queue_desc_t *description,
                                    ze_command_list_handle_t *list) {
    *list = new_list(context, description->ordinal);
    (*list)->immediate = true;
    (*list)->in_order = getenv("STANDIN_IN_ORDER") && description->flags & QUEUE_FLAG_IN_ORDER;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t close_list(ze_command_list_handle_t list) {
    list->closed = true;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t reset_list(ze_command_list_handle_t list) {
    LOCKED;
    require(has_fault("lost") || (!list->executions && !(list->immediate && list->first)),
            "a list is idle when it is reset or destroyed");
    while (list->first) {
        command *work = take_next(list);
        free(work->launch);
        free(work);
    }
    list->closed = false;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t destroy_list(ze_command_list_handle_t list) {
    reset_list(list);
    LOCKED;
    list->context->children--;
    free(list);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t create_queue(ze_context_handle_t context, ze_device_handle_t device,
                                const ze_command_queue_desc_t *description,
                                ze_command_queue_handle_t *queue) {
    return create_immediate(context, device, description, (ze_command_list_handle_t *)queue);
}

static ze_result_t destroy_queue(ze_command_queue_handle_t queue) {
    return destroy_list((ze_command_list_handle_t)queue);
}

/* The commands move to the queue, so a list can be executed only once between resets. */
static ze_result_t execute(ze_command_queue_handle_t handle, uint32_t count,
                           ze_command_list_handle_t *lists, ze_fence_handle_t fence) {
    LOCKED;
    ze_command_list_handle_t queue = (ze_command_list_handle_t)handle;
    require(count == 1 && lists[0]->closed && lists[0]->first, "a queue takes one closed list");
    for (command *work = lists[0]->first; work; work = work->next) {
        push(queue, *work);
        work->launch = NULL;
    }
    if (fence)
        push(queue, (command){.kind = BARRIER, .signal = (ze_event_handle_t)fence});
    queue->last->source = lists[0];
    lists[0]->executions++;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t create_pool(ze_context_handle_t context, const ze_event_pool_desc_t *description,
                               uint32_t count, ze_device_handle_t *devices,
                               ze_event_pool_handle_t *pool) {
    LOCKED;
    require(description->flags & ZE_EVENT_POOL_FLAG_HOST_VISIBLE, "the host can see an event");
    *pool = zeroed(sizeof **pool);
    (*pool)->context = context;
    context->children++;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t destroy_pool(ze_event_pool_handle_t pool) {
    LOCKED;
    pool->context->children--;
    free(pool);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t create_event(ze_event_pool_handle_t pool, const ze_event_desc_t *description,
                                ze_event_handle_t *event) {
    *event = zeroed(sizeof **event);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t reset_event(ze_event_handle_t event) {
    LOCKED;
    require(has_fault("lost") || (!event->signaller && !event->waiters),
            "no queue refers to an event that is reset or destroyed");
    event->signalled = false;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t destroy_event(ze_event_handle_t event) {
    reset_event(event);
    free(event);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t query_event(ze_event_handle_t event) {
    LOCKED;
    return event->signalled ? ZE_RESULT_SUCCESS : ZE_RESULT_NOT_READY;
}

static ze_result_t await_event(ze_event_handle_t event, uint64_t timeout) {
    LOCKED;
    if (has_fault("lost"))
        return ZE_RESULT_ERROR_DEVICE_LOST;
    run_until(event);
    memory_close_all();
    return ZE_RESULT_SUCCESS;
}

static ze_result_t create_fence(ze_command_queue_handle_t queue, const ze_fence_desc_t *description,
                                ze_fence_handle_t *fence) {
    return create_event(NULL, NULL, (ze_event_handle_t *)fence);
}

EXPORT_TABLE(CommandList, command_list, .pfnCreate = create_list,
             .pfnCreateImmediate = create_immediate, .pfnDestroy = destroy_list,
             .pfnClose = close_list, .pfnReset = reset_list, .pfnAppendBarrier = append_barrier,
             .pfnAppendWaitOnEvents = append_wait, .pfnAppendMemoryCopy = append_copy,
             .pfnAppendMemoryFill = append_fill, .pfnAppendMemoryPrefetch = append_prefetch,
             .pfnAppendWriteGlobalTimestamp = append_timestamp,
             .pfnAppendLaunchKernel = append_launch)
EXPORT_TABLE(CommandQueue, command_queue, .pfnCreate = create_queue, .pfnDestroy = destroy_queue,
             .pfnExecuteCommandLists = execute)
EXPORT_TABLE(EventPool, event_pool, .pfnCreate = create_pool, .pfnDestroy = destroy_pool)
EXPORT_TABLE(Event, event, .pfnCreate = create_event, .pfnDestroy = destroy_event,
             .pfnHostReset = reset_event, .pfnQueryStatus = query_event,
             .pfnHostSynchronize = await_event)
EXPORT_TABLE(Fence, fence, .pfnCreate = create_fence,
             .pfnDestroy = (ze_pfnFenceDestroy_t)destroy_event,
             .pfnReset = (ze_pfnFenceReset_t)reset_event,
             .pfnQueryStatus = (ze_pfnFenceQueryStatus_t)query_event,
             .pfnHostSynchronize = (ze_pfnFenceHostSynchronize_t)await_event)
