/* The members of libsycl that the Python package calls. A queue is a `caller`. */
#include <stdlib.h>

#include "tests/backends/xpu/caller.h"

/* Large enough to be returned through memory, like the real classes. */
typedef struct {
    void *padding[2];
    void *handle;
} object;

#define MEMBER(result, name, symbol, ...)                                                          \
    result name(__VA_ARGS__) __asm__("_ZNK4sycl3_V1" symbol);                                      \
    result name(__VA_ARGS__)

MEMBER(char, get_backend, "5queue11get_backendEv", const caller *queue) {
    enum { OPENCL = 1, LEVEL_ZERO = 2 };
    return getenv("ONEAPI_DEVICE_SELECTOR") ? OPENCL : LEVEL_ZERO;
}

MEMBER(object, get_context, "5queue11get_contextEv", const caller *queue) {
    return (object){.handle = caller_device(queue)->context};
}

MEMBER(object, get_device, "5queue10get_deviceEv", const caller *queue) {
    return (object){.handle = caller_device(queue)->device};
}

MEMBER(void *, native_context, "7context9getNativeEv", const object *context) {
    return context->handle;
}

MEMBER(void *, native_device, "6device9getNativeEv", const object *device) {
    return device->handle;
}

MEMBER(void *, native_queue, "5queue9getNativeERi", const caller *queue, int *is_immediate) {
    *is_immediate = !getenv("FAKE_SYCL_BATCHES");
    return caller_stream(queue)->list;
}
