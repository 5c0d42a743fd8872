#include "checkpoint/model/device.h"

#include "checkpoint/model/transpose.h"

kbit_status device_pool_alloc(device_pool *pool, size_t bytes, void *pointer) {
    if (pool->count == DEVICE_POOL_SIZE)
        return OUT_OF_MEMORY();
    /* Never NULL, even for no values: ops choose the kind of scales by which pointers are set. */
    TRY(kbit_alloc(pool->device, KBIT_MEMORY_DEVICE, bytes ? bytes : 1,
                   &pool->buffers[pool->count]));
    memcpy(pointer, &pool->buffers[pool->count++], sizeof(void *));
    return KBIT_OK;
}

static bool is_host(kbit_device *device) {
    kbit_device_info info = {.struct_size = sizeof info};
    return kbit_device_get_info(device, &info) == KBIT_OK && info.kind == KBIT_DEVICE_CPU;
}

kbit_status device_pool_load(device_pool *pool, const kbit_checkpoint *model,
                             const stored_tensor *tensor, void *pointer) {
    TRY(device_pool_alloc(pool, tensor->bytes, pointer));
    char *dst = pool->buffers[pool->count - 1];
    if (is_host(pool->device) || tensor->bytes == 0)
        return model_read(model, tensor, 0, tensor->bytes, dst);
    void *chunk = malloc(smaller(tensor->bytes, CHUNK_BYTES));
    kbit_status status = chunk ? KBIT_OK : OUT_OF_MEMORY();
    for (uint64_t done = 0; status == KBIT_OK && done < tensor->bytes; done += CHUNK_BYTES) {
        const size_t bytes = smaller(tensor->bytes - done, CHUNK_BYTES);
        status = model_read(model, tensor, done, bytes, chunk);
        if (status == KBIT_OK)
            status = kbit_upload(pool->device, dst + done, chunk, bytes, NULL);
    }
    free(chunk);
    return status;
}

kbit_status device_pool_upload(device_pool *pool, const void *src, size_t bytes, void *pointer) {
    TRY(device_pool_alloc(pool, bytes, pointer));
    return kbit_upload(pool->device, pool->buffers[pool->count - 1], src, bytes, NULL);
}

static kbit_status read_values(const kbit_checkpoint *model, const stored_tensor *tensor,
                               kbit_dtype dtype, void **values) {
    *values = malloc(tensor->count * kbit_dtype_size(dtype) + 1);
    return *values ? model_read_values(model, tensor, 0, tensor->count, dtype, *values)
                   : OUT_OF_MEMORY();
}

kbit_status device_pool_load_values(device_pool *pool, const kbit_checkpoint *model,
                                    const stored_tensor *tensor, kbit_dtype dtype, bool transpose,
                                    const void **values) {
    if (!transpose && dtype == tensor->dtype)
        return device_pool_load(pool, model, tensor, (void *)values);
    void *host;
    kbit_status status = (transpose ? read_transposed : read_values)(model, tensor, dtype, &host);
    if (status == KBIT_OK)
        status =
            device_pool_upload(pool, host, tensor->count * kbit_dtype_size(dtype), (void *)values);
    free(host);
    return status;
}

void device_pool_release(device_pool *pool) {
    while (pool->count > 0)
        kbit_free(pool->device, pool->buffers[--pool->count]);
}

kbit_status device_run(kbit_device *device, kbit_op op, const void *args) {
    kbit_plan plan = {.struct_size = sizeof plan};
    TRY(kbit_query(device, op, args, NULL, &plan));
    kbit_exec exec = {.struct_size = sizeof exec, .workspace_bytes = plan.workspace_bytes};
    TRY(kbit_alloc(device, KBIT_MEMORY_DEVICE, exec.workspace_bytes, &exec.workspace));
    const kbit_status status = kbit_run(device, op, args, &exec);
    kbit_free(device, exec.workspace);
    return status;
}
