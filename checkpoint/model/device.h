/* Moving tensors to a device and running ops on them, on its default stream. */
#ifndef KBIT_CHECKPOINT_DEVICE_H
#define KBIT_CHECKPOINT_DEVICE_H

#include "checkpoint/model/model.h"

enum { DEVICE_POOL_SIZE = 8 };

/* The few buffers of one job, freed together. */
typedef struct {
    kbit_device *device;
    void *buffers[DEVICE_POOL_SIZE];
    int count;
} device_pool;

/* `pointer` is the address of a pointer of any type. */
kbit_status device_pool_alloc(device_pool *pool, size_t bytes, void *pointer);

/* Allocates a buffer and fills it with the tensor's bytes. */
kbit_status device_pool_load(device_pool *pool, const kbit_checkpoint *model,
                             const stored_tensor *tensor, void *pointer);

kbit_status device_pool_upload(device_pool *pool, const void *src, size_t bytes, void *pointer);

/* Puts a floating-point tensor on the pool's device as `dtype`, with each of its matrices
 * transposed if need be. */
kbit_status device_pool_load_values(device_pool *pool, const kbit_checkpoint *model,
                                    const stored_tensor *tensor, kbit_dtype dtype, bool transpose,
                                    const void **values);

void device_pool_release(device_pool *pool);

/* Runs an op with the workspace that it asks for. */
kbit_status device_run(kbit_device *device, kbit_op op, const void *args);

#endif
