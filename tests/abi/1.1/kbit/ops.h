/* Running ops. Their arguments are in blockwise.h, matmul.h, int8.h and optimizer.h.
 *
 * - Data pointers are in the device's memory, aligned to their element type. Argument structs are
 *   in host memory and may be reused when the call returns.
 * - Matrices are row-major. A leading dimension (`ld_*`) counts values; 0 means no gap.
 * - Any size may be 0, and a pointer to no values may be NULL. No output may overlap another
 * operand.
 * - On a GPU an op only enqueues. The same call on the same device gives the same bits. */
#ifndef KBIT_OPS_H
#define KBIT_OPS_H

#include "kbit/blockwise.h"
#include "kbit/int8.h"
#include "kbit/matmul.h"
#include "kbit/memory.h"
#include "kbit/optimizer.h"

KBIT_BEGIN_DECLS

/* Every op, as X(CONSTANT, name). New ones are appended. */
#define KBIT_OPS(X)                                                                                \
    X(QUANTIZE4, quantize4)                                                                        \
    X(DEQUANTIZE4, dequantize4)                                                                    \
    X(QUANTIZE8, quantize8)                                                                        \
    X(DEQUANTIZE8, dequantize8)                                                                    \
    X(MATMUL, matmul)                                                                              \
    X(MATMUL4, matmul4)                                                                            \
    X(MATMUL4_BACKWARD, matmul4_backward)                                                          \
    X(MATMUL4_GROUPED, matmul4_grouped)                                                            \
    X(MATMUL4_GROUPED_BACKWARD, matmul4_grouped_backward)                                          \
    X(INT8_QUANTIZE, int8_quantize)                                                                \
    X(INT8_OUTLIERS, int8_outliers)                                                                \
    X(INT8_DEQUANTIZE, int8_dequantize)                                                            \
    X(INT8_MATMUL, int8_matmul)                                                                    \
    X(INT8_RESCALE, int8_rescale)                                                                  \
    X(INT8_LINEAR, int8_linear)                                                                    \
    X(OPTIMIZER_STEP, optimizer_step)

#define KBIT_OP_CONSTANT_(constant, name) KBIT_OP_##constant,
typedef enum kbit_op { KBIT_OPS(KBIT_OP_CONSTANT_) KBIT_OP_COUNT } kbit_op;
#undef KBIT_OP_CONSTANT_

enum {
    /* Refuses an op that would be staged through the CPU plugin. */
    KBIT_EXEC_NO_STAGING = 1 << 0,
    /* Promises that no pending work writes the weights or their scales, so that a kernel may start
     * to read them before the work ahead of it has finished. */
    KBIT_EXEC_CONSTANT_WEIGHTS = 1 << 1,
    /* Skips asking the driver whether the device can reach each operand. */
    KBIT_EXEC_TRUST_POINTERS = 1 << 2,
    /* Lets a forward 4-bit product round its activations and decoded weights to int8 where that is
     * faster, for a relative error of up to 2e-2 on random data. Other ops ignore it, and so may a
     * backend. */
    KBIT_EXEC_INT8_ACTIVATIONS = 1 << 3,
};

/* What the caller lends to one op. A NULL kbit_exec means all defaults. */
typedef struct kbit_exec {
    size_t struct_size;
    kbit_stream stream;
    /* Scratch device memory of any alignment and content, in use until the op has finished. With
     * less than the plan asks for, the op picks a kernel that needs none. */
    void *workspace;
    size_t workspace_bytes;
    int32_t num_threads; /* CPU threads; 0 is the context's setting */
    uint32_t flags;
} kbit_exec;

typedef enum kbit_route {
    KBIT_ROUTE_NATIVE = 0,   /* the plugin's own kernel */
    KBIT_ROUTE_COMPOSED = 1, /* built from other ops of the plugin */
    KBIT_ROUTE_STAGED = 2,   /* copied to the CPU plugin and back: it allocates and synchronizes */
} kbit_route;

typedef struct kbit_plan {
    size_t struct_size;
    const char *kernel;     /* what would run with this kbit_exec; lives as long as the context */
    size_t workspace_bytes; /* what the fastest kernel wants, whatever this kbit_exec lends */
    kbit_route route;
    uint32_t reserved;
} kbit_plan;

/* For each op:
 *   kbit_status kbit_<op>(device, const kbit_<op>_args *, const kbit_exec *);
 *   kbit_status kbit_<op>_query(device, const kbit_<op>_args *, const kbit_exec *, kbit_plan *);
 * A query makes the same checks and the same choice as a run, and touches no data. */
#define KBIT_OP_FUNCTIONS_(constant, name)                                                         \
    KBIT_API kbit_status kbit_##name(kbit_device *device, const kbit_##name##_args *args,          \
                                     const kbit_exec *exec);                                       \
    KBIT_API kbit_status kbit_##name##_query(kbit_device *device, const kbit_##name##_args *args,  \
                                             const kbit_exec *exec, kbit_plan *plan);
KBIT_OPS(KBIT_OP_FUNCTIONS_)
#undef KBIT_OP_FUNCTIONS_

/* The same by number, for bindings and harnesses. `args` is that op's struct. */
KBIT_API kbit_status kbit_run(kbit_device *device, kbit_op op, const void *args,
                              const kbit_exec *exec);
KBIT_API kbit_status kbit_query(kbit_device *device, kbit_op op, const void *args,
                                const kbit_exec *exec, kbit_plan *plan);

/* Such as "matmul4"; NULL past the last op that the library knows. */
KBIT_API const char *kbit_op_name(kbit_op op);

KBIT_END_DECLS

#endif
