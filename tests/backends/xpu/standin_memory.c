/* Allocations are mappings with an unreadable page behind them. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/backends/xpu/standin.h"

typedef struct allocation {
    struct allocation *next;
    ze_context_handle_t context;
    ze_device_handle_t device;
    ze_memory_type_t type;
    char *start;
    size_t bytes;
    bool is_open;
} allocation;

static allocation *allocations;

static size_t mapped_bytes(const allocation *block) {
    return block->bytes + (size_t)getpagesize();
}

static allocation **find(ze_context_handle_t context, const void *pointer) {
    allocation **link = &allocations;
    while (*link && ((*link)->context != context ||
                     (uintptr_t)pointer - (uintptr_t)(*link)->start >= (*link)->bytes))
        link = &(*link)->next;
    return link;
}

ze_memory_type_t memory_open(ze_context_handle_t context, const void *pointer) {
    allocation *block = *find(context, pointer);
    if (block && !block->is_open) {
        require(mprotect(block->start, block->bytes, PROT_READ | PROT_WRITE) == 0, "memory opens");
        block->is_open = true;
    }
    return block ? block->type : ZE_MEMORY_TYPE_UNKNOWN;
}

void memory_close_all(void) {
    for (allocation *block = allocations; block; block = block->next) {
        if (block->is_open && block->type == ZE_MEMORY_TYPE_DEVICE) {
            mprotect(block->start, block->bytes, PROT_NONE);
            block->is_open = false;
        }
    }
}

/* The harness clears gigabytes to keep a GPU busy. Dropping the pages has the same effect. */
void memory_fill(void *dst, uint8_t value, size_t bytes) {
    const bool is_whole_pages = ((uintptr_t)dst | bytes) % (size_t)getpagesize() == 0;
    if (value || !is_whole_pages || madvise(dst, bytes, MADV_DONTNEED) != 0)
        memset(dst, value, bytes);
}

static ze_result_t allocate(allocation wanted, const void *extension, void **pointer) {
    LOCKED;
    const ze_relaxed_allocation_limits_exp_desc_t *limits = extension;
    const bool relaxed = limits &&
                         limits->stype == ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC &&
                         limits->flags == ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE;
    if (wanted.bytes > LARGEST_PLAIN_ALLOCATION && !relaxed)
        return ZE_RESULT_ERROR_UNSUPPORTED_SIZE;
    if (wanted.bytes > DEVICE_MEMORY)
        return ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
    wanted.start = mmap(NULL, mapped_bytes(&wanted), PROT_NONE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (wanted.start == MAP_FAILED)
        return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    wanted.next = allocations;
    allocations = zeroed(sizeof wanted);
    *allocations = wanted;
    wanted.context->children++;
    if (wanted.type != ZE_MEMORY_TYPE_DEVICE)
        memory_open(wanted.context, wanted.start);
    *pointer = wanted.start;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t allocate_device(ze_context_handle_t context,
                                   const ze_device_mem_alloc_desc_t *on_device, size_t bytes,
                                   size_t alignment, ze_device_handle_t device, void **pointer) {
    return allocate((allocation){NULL, context, device, ZE_MEMORY_TYPE_DEVICE, .bytes = bytes},
                    on_device->pNext, pointer);
}

static ze_result_t allocate_host(ze_context_handle_t context,
                                 const ze_host_mem_alloc_desc_t *on_host, size_t bytes,
                                 size_t alignment, void **pointer) {
    return allocate((allocation){NULL, context, NULL, ZE_MEMORY_TYPE_HOST, .bytes = bytes},
                    on_host->pNext, pointer);
}

static ze_result_t allocate_shared(ze_context_handle_t context,
                                   const ze_device_mem_alloc_desc_t *on_device,
                                   const ze_host_mem_alloc_desc_t *on_host, size_t bytes,
                                   size_t alignment, ze_device_handle_t device, void **pointer) {
    return allocate((allocation){NULL, context, device, ZE_MEMORY_TYPE_SHARED, .bytes = bytes},
                    on_device->pNext, pointer);
}

static ze_result_t release(ze_context_handle_t context, void *pointer) {
    LOCKED;
    allocation **link = find(context, pointer);
    allocation *block = *link;
    require(block && block->start == pointer, "what is freed was allocated in that context");
    *link = block->next;
    munmap(block->start, mapped_bytes(block));
    free(block);
    context->children--;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t describe(ze_context_handle_t context, const void *pointer,
                            ze_memory_allocation_properties_t *properties,
                            ze_device_handle_t *device) {
    LOCKED;
    const allocation *block = *find(context, pointer);
    properties->type = block ? block->type : ZE_MEMORY_TYPE_UNKNOWN;
    if (device && block)
        *device = block->device;
    return ZE_RESULT_SUCCESS;
}

EXPORT_TABLE(Mem, mem, .pfnAllocDevice = allocate_device, .pfnAllocHost = allocate_host,
             .pfnAllocShared = allocate_shared, .pfnFree = release,
             .pfnGetAllocProperties = describe)
