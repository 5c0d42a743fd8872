/* Another library in the process, with a Level Zero context of its own on the last device. */
#ifndef KBIT_TESTS_XPU_CALLER_H
#define KBIT_TESTS_XPU_CALLER_H

#include <stdbool.h>

#include "kbit/kbit.h"

typedef struct caller caller;

/* It submits to an immediate list, or else to a queue. */
caller *caller_create(bool immediate);
void caller_destroy(caller *other);

const kbit_native_device *caller_device(const caller *other);
const kbit_native_stream *caller_stream(const caller *other);

/* Device memory, which is freed with the caller. */
void *caller_alloc(caller *other, size_t bytes);

/* Enqueues a copy with no barrier before or after it. */
void caller_copy(caller *other, void *dst, const void *src, size_t bytes);
void caller_finish(caller *other);

#endif
