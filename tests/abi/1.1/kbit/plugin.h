/* The interface of a backend. A plugin is a shared object named kbit-NAME.so or
 * kbit-NAME-VARIANT.so that exports kbit_plugin_entry and links nothing from libkbit.
 *
 * Tables only grow at the end, and a NULL slot means unsupported. A slot that fails returns what
 * host->fail returns. Slots may be called from several threads at once, unless they say otherwise.
 */
#ifndef KBIT_PLUGIN_H
#define KBIT_PLUGIN_H

#include "kbit/kbit.h"

KBIT_BEGIN_DECLS

/* The core's services. It outlives the instance that receives it. */
typedef struct kbit_host {
    size_t struct_size;
    void (*log)(const struct kbit_host *host, kbit_log_level level, const char *format, ...)
        KBIT_PRINTF(3);
    /* Sets the calling thread's error message and returns `status`. */
    kbit_status (*fail)(kbit_status status, const char *format, ...) KBIT_PRINTF(2);
    /* During `create`: what the user can do about the failure that it is about to return. */
    void (*set_remedy)(const struct kbit_host *host, const char *format, ...) KBIT_PRINTF(2);
    const char *sysroot; /* put this before /sys and /proc; "" by default */
    int32_t num_threads; /* the context's setting; 0 leaves it to the plugin */
    uint32_t reserved;
} kbit_host;

/* What a plugin sees of a codebook. The core owns it. */
struct kbit_codebook {
    size_t struct_size;
    const float *values; /* in host memory */
    int32_t size;        /* 16 or 256 */
    int32_t sorted;      /* non-zero if no value is below the one before it */
    void *state;         /* what codebook_create made, or NULL without that slot */
};

/* One call of an op. */
typedef struct kbit_call {
    size_t struct_size;
    kbit_stream stream;
    void *workspace; /* NULL, or aligned to KBIT_WORKSPACE_ALIGNMENT */
    size_t workspace_bytes;
    int32_t num_threads; /* 0 leaves it to the plugin */
    uint32_t flags;      /* KBIT_EXEC_* */
    int32_t tier;        /* the highest tier to use, as an index into kbit_plugin.tiers */
    int32_t query;       /* non-zero: choose the kernel, set the results, and touch no data */
    /* Results, set on a query and on a run. */
    const char *kernel;      /* a string constant */
    size_t workspace_wanted; /* by the fastest kernel */
} kbit_call;

enum {
    KBIT_WORKSPACE_ALIGNMENT = 256,
    /* Every struct that the core passes in is padded with zeros to this size, so a plugin built
     * against a later minor version may read the fields that it knows. Elements of an array have
     * only their stride. */
    KBIT_STRUCT_CAPACITY = 512,
};

/* The core has checked the arguments and filled in their defaults: leading dimensions, codebooks
 * and gnorm_scale are never zero. A call that has nothing to write does not reach the plugin. To
 * decline a call, return KBIT_ERROR_UNSUPPORTED before writing anything, and the core falls back.
 */
#define KBIT_OP_SLOT_(constant, name)                                                              \
    kbit_status (*(name))(void *device, const kbit_##name##_args *args, kbit_call *call);
typedef struct kbit_op_table {
    size_t struct_size;
    KBIT_OPS(KBIT_OP_SLOT_)
} kbit_op_table;
#undef KBIT_OP_SLOT_

typedef enum kbit_copy_kind {
    KBIT_COPY_UPLOAD = 0,    /* as kbit_upload */
    KBIT_COPY_DOWNLOAD = 1,  /* as kbit_download */
    KBIT_COPY_ON_DEVICE = 2, /* as kbit_copy */
} kbit_copy_kind;

/* Memory and ordering, as in memory.h; sizes are never zero. A plugin that works on host memory and
 * finishes each op before it returns needs no such table. Any other needs alloc, free, copy, fill
 * and stream_synchronize. */
typedef struct kbit_runtime_table {
    size_t struct_size;
    kbit_status (*alloc)(void *device, kbit_memory_kind kind, size_t bytes, void **pointer);
    kbit_status (*free)(void *device, kbit_memory_kind kind, void *pointer);
    kbit_status (*copy)(void *device, kbit_copy_kind kind, void *dst, const void *src, size_t bytes,
                        kbit_stream stream);
    kbit_status (*fill)(void *device, void *dst, uint8_t value, size_t bytes, kbit_stream stream);
    kbit_status (*prefetch)(void *device, const void *pointer, size_t bytes, kbit_memory_kind to,
                            kbit_stream stream);
    /* Non-zero if the device's kernels can use that address. */
    int (*can_reach)(void *device, const void *pointer);

    kbit_status (*stream_create)(void *device, kbit_stream *stream);
    void (*stream_destroy)(void *device, kbit_stream stream);
    kbit_status (*stream_synchronize)(void *device, kbit_stream stream);
    kbit_status (*stream_wait)(void *device, kbit_stream stream, void *event);
    /* Non-zero during a graph capture. It is also called on an unprepared device. */
    int (*stream_is_capturing)(void *device, kbit_stream stream);

    kbit_status (*event_create)(void *device, void **event);
    void (*event_destroy)(void *device, void *event);
    kbit_status (*event_record)(void *device, void *event, kbit_stream stream);
    kbit_status (*event_synchronize)(void *device, void *event);
    kbit_status (*event_elapsed)(void *device, void *start, void *end, double *seconds);

    kbit_status (*graph_begin)(void *device, kbit_stream stream);
    kbit_status (*graph_end)(void *device, kbit_stream stream, void **graph);
    kbit_status (*graph_launch)(void *device, void *graph, kbit_stream stream);
    void (*graph_destroy)(void *device, void *graph);

    /* As kbit_stream_adopt; exactly one handle is set. */
    kbit_status (*stream_adopt)(void *device, const kbit_native_stream *native,
                                kbit_stream *stream);
} kbit_runtime_table;

typedef struct kbit_plugin {
    size_t struct_size;
    uint32_t abi_major; /* KBIT_ABI_MAJOR; the fields up to abi_minor never move */
    uint32_t abi_minor;
    const char *version;
    const char *const *targets; /* optional: architectures that it has code for; ends with NULL */
    const char *const *tiers;   /* optional: kernel tiers from "portable" upwards; ends with NULL */

    /* Starts one instance for one context, and counts its devices. With none, it fails with
     * KBIT_ERROR_NO_DEVICE and the reason. Keep it cheap: heavy work belongs to `prepare`. */
    kbit_status (*create)(const kbit_host *host, void **instance, int32_t *device_count);
    void (*destroy)(void *instance);

    /* Called once for each index, after `create`. Gives the pointer that the other slots receive,
     * and fills in name, arch, bus_id, kind, memory_total, cache_bytes, compute_units,
     * tier_count (how many of `tiers` run on it) and, if `prepare` is known to fail, unsupported.
     * Strings must live as long as the instance. */
    kbit_status (*get_device)(void *instance, int32_t index, void **device, kbit_device_info *info);

    /* Optional. Called once, before any slot below but get_usage; again if it failed. */
    kbit_status (*prepare)(void *device);
    /* Optional. The figures arrive as -1: set those that can be read. */
    void (*get_usage)(void *device, kbit_device_usage *usage);
    /* Optional. Makes the device's form of a codebook, which must be usable on any stream. */
    kbit_status (*codebook_create)(void *device, const kbit_codebook *codebook, void **state);
    void (*codebook_destroy)(void *device, void *state);

    const kbit_runtime_table *runtime;
    const kbit_op_table *ops;

    /* Optional. As kbit_device_adopt, before or after `prepare` but never during it. It is offered
     * to each device in turn; one that the handles do not name returns KBIT_ERROR_NO_DEVICE. */
    kbit_status (*adopt)(void *device, const kbit_native_device *native);

    /* Since 1.1. The newest minor version whose formats, codebooks and fields the slots either
     * serve or decline. A call that needs a later one never reaches the plugin: the core falls
     * back. Write the number, not KBIT_ABI_MINOR, so that a rebuild against newer headers claims
     * nothing new. */
    uint32_t understood_minor;
    /* Since 1.1. Among devices of one kind, "auto" takes that of the plugin with the highest. */
    int32_t priority;
} kbit_plugin;

/* The priority of kbit's own plugins. */
enum { KBIT_PRIORITY_BUILT_IN = 100 };

/* Gets the core's ABI version and returns a static table, without touching a driver. The core reads
 * the table's own version before anything else, so a plugin may return it whatever it is given. */
KBIT_EXPORT const kbit_plugin *kbit_plugin_entry(uint32_t abi_major, uint32_t abi_minor);

KBIT_END_DECLS

#endif
