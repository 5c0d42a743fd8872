/* Ordered execution, on the plugin's own immediate command lists and on a caller's list or queue.
 * A NULL stream is the device's default one. Any thread may use any stream. */
#ifndef KBIT_XPU_STREAM_H
#define KBIT_XPU_STREAM_H

#include "backends/xpu/device.h"

/* `native` is NULL for a list of the plugin's own. */
ze_result_t xpu_stream_create(xpu_device *device, const kbit_native_stream *native,
                              xpu_stream **stream);
/* Waits for its work first. */
void xpu_stream_destroy(xpu_device *device, xpu_stream *stream);

typedef ze_result_t xpu_append(xpu_device *device, ze_command_list_handle_t list,
                               const void *command);

/* Enqueues what `append` appends, and then the signal of `mark` unless that is NULL. */
ze_result_t xpu_enqueue(xpu_device *device, xpu_stream *stream, xpu_append *append,
                        const void *command, xpu_mark *mark);

ze_result_t xpu_stream_synchronize(xpu_device *device, xpu_stream *stream);

/* Waits for the plugin's work on every stream, and touches no adopted handle. */
ze_result_t xpu_synchronize_all(xpu_device *device);

#endif
