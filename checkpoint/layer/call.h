/* One call on a layer: a few ops, which are run or only queried, and the scratch between them. */
#ifndef KBIT_CHECKPOINT_LAYER_CALL_H
#define KBIT_CHECKPOINT_LAYER_CALL_H

#include "checkpoint/support/support.h"

typedef struct {
    const kbit_layer *layer;
    kbit_device *device;
    bool is_query;
    kbit_exec exec;       /* for the ops, with the workspace that the scratch has left */
    kbit_plan plan;       /* of the ops so far */
    bool is_unsupported;  /* a query found one of them to be so */
    size_t scratch_bytes; /* with the slack for alignment */
    void *allocated;
} layer_call;

typedef kbit_status layer_work(layer_call *call, const void *args);

/* Runs `work`. `name` starts the message of a failure. */
kbit_status layer_run(const char *name, layer_work *work, const kbit_layer *layer, const void *args,
                      const kbit_exec *exec);
kbit_status layer_query(const char *name, layer_work *work, const kbit_layer *layer,
                        const void *args, const kbit_exec *exec, kbit_plan *plan);

/* Device memory for [rows, columns] values, once in a call and before its ops. */
kbit_status call_scratch(layer_call *call, int64_t rows, int64_t columns, kbit_dtype dtype,
                         void **scratch);

kbit_status call_op(layer_call *call, kbit_op op, const void *args);

#endif
