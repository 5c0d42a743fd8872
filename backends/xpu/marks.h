/* A mark is one signal of one Level Zero event. Such an event cannot be signalled again until it is
 * reset, nor be reset while a queue may still signal or await it. So each point in a stream takes a
 * fresh mark, which returns to the pool once it is signalled and nothing refers to it. */
#ifndef KBIT_XPU_MARKS_H
#define KBIT_XPU_MARKS_H

#include <pthread.h>

#include "backends/xpu/loader.h"

typedef struct xpu_device xpu_device;

typedef struct xpu_mark {
    ze_event_handle_t event;
    uint64_t *timestamp;      /* in memory that the device can write */
    struct xpu_mark *awaited; /* a reference, held because the commands before this mark await it */
    struct xpu_mark *next;
    int references;
} xpu_mark;

typedef struct {
    pthread_mutex_t lock;
    struct mark_block *blocks;
    xpu_mark *unused;
    xpu_mark *oldest, *newest; /* without references, but perhaps not yet signalled */
} xpu_marks;

/* Gives an unsignalled mark with one reference. */
ze_result_t xpu_mark_take(xpu_device *device, xpu_mark **mark);
xpu_mark *xpu_mark_retain(xpu_device *device, xpu_mark *mark);
/* NULL is ignored. */
void xpu_mark_release(xpu_device *device, xpu_mark *mark);
ze_result_t xpu_mark_wait(const xpu_device *device, const xpu_mark *mark);

/* Once every stream is idle. */
void xpu_marks_destroy(xpu_device *device);

#endif
