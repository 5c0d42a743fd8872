/* Working on another library's memory and streams, where these belong to handles that the library
 * made for itself. Of the backends, only xpu needs this: the others take the vendor's pointers and
 * streams as they are, and answer KBIT_ERROR_UNSUPPORTED here.
 *
 * kbit never destroys an adopted handle. It must outlive what adopted it. */
#ifndef KBIT_ADOPT_H
#define KBIT_ADOPT_H

#include "kbit/memory.h"

KBIT_BEGIN_DECLS

typedef struct kbit_native_device {
    size_t struct_size;
    void *context; /* xpu: a ze_context_handle_t */
    void *device;  /* xpu: a ze_device_handle_t */
} kbit_native_device;

/* Gives the device of `backend` that the handles name, which from then on works in that native
 * context. Call it before anything prepares that device. The same handles may be adopted again; for
 * another native context on the same device, create another kbit_context. */
KBIT_API kbit_status kbit_device_adopt(kbit_context *context, const char *backend,
                                       const kbit_native_device *native, kbit_device **device);

enum {
    /* Each call waits for the work that it submits. Use it where the handle's owner waits only for
     * its own last command, as SYCL's first Level Zero adapter does. Since ABI 1.1. */
    KBIT_ADOPT_BLOCKING = 1 << 0,
};

/* Set exactly one handle. It must belong to the device's native context, and run kernels. */
typedef struct kbit_native_stream {
    size_t struct_size;
    void *queue; /* xpu: a ze_command_queue_handle_t of the first queue group that computes */
    void *list;  /* xpu: an immediate ze_command_list_handle_t */
    uint64_t flags;
} kbit_native_stream;

/* Makes a stream whose work runs after what was submitted to the handle before it, and before what
 * is submitted later. No other thread may use the handle during a call that takes this stream. End
 * it with kbit_stream_destroy. */
KBIT_API kbit_status kbit_stream_adopt(kbit_device *device, const kbit_native_stream *native,
                                       kbit_stream *stream);

KBIT_END_DECLS

#endif
