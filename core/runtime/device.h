#ifndef KBIT_CORE_DEVICE_H
#define KBIT_CORE_DEVICE_H

#include <stdatomic.h>

#include "common/numerics/codebooks.h"
#include "core/runtime/context.h"

/* What kbit_alloc has given out. */
typedef struct {
    pthread_mutex_t lock;
    void *tree;
    uint64_t bytes;
} allocation_registry;

struct kbit_device {
    void *state; /* the plugin's */
    kbit_context *context;
    const kbit_plugin *table;
    kbit_op_table ops;
    kbit_runtime_table runtime;
    bool uses_host_memory; /* and finishes each op before it returns */
    kbit_device_info info;
    char id[WORD_CAPACITY];

    atomic_bool prepared; /* the plugin, and `standard` too */
    pthread_mutex_t prepare_lock;
    bool plugin_prepared;
    const kbit_codebook *standard[STANDARD_CODEBOOKS + 1]; /* by kbit_codebook_id */

    allocation_registry allocations;

    _Atomic(kbit_device *) staging_device;
    atomic_bool told_of_composition[KBIT_OP_COUNT];
    atomic_bool told_of_staging[KBIT_OP_COUNT];
};

/* What a kbit_codebook pointer points to. */
typedef struct {
    PADDED(kbit_codebook) shown;
    kbit_device *device;
    kbit_codebook_id standard_id; /* 0 for the caller's own */
    uint32_t abi_minor;           /* the version that added it; an older plugin is never shown it */
    float values[CODEBOOK8_SIZE];
} codebook_record;

static inline const codebook_record *codebook_record_of(const kbit_codebook *codebook) {
    return (const codebook_record *)codebook;
}

/* `device` arrives zeroed. */
kbit_status device_start(kbit_device *device, plugin_file *plugin, int32_t index);
void device_stop(kbit_device *device);

bool device_is_capturing(const kbit_device *device, kbit_stream stream);

/* Prepares the device for work on `stream`, unless that stream is being captured. */
kbit_status device_prepare_for(kbit_device *device, kbit_stream stream);

/* Refuses an address that the device's kernels cannot use. */
kbit_status device_check_reach(const kbit_device *device, const char *name, const void *pointer);

/* codebook.c */
kbit_status codebooks_create_standard(kbit_device *device);
void codebooks_destroy_standard(kbit_device *device);

/* host_runtime.c */
extern const kbit_runtime_table host_runtime;

/* memory.c */
void allocations_forget(allocation_registry *registry);

#endif
