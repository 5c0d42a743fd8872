/* What Windows shows of the GPUs, with no vendor's runtime: for the hip plugin and the doctor. */
#ifndef KBIT_COMMON_DXGI_WINDOWS_H
#define KBIT_COMMON_DXGI_WINDOWS_H

#include <stdint.h>

enum { DXGI_MOST_GPUS = 32 };

typedef enum { DXGI_KIND_UNKNOWN, DXGI_KIND_DISCRETE, DXGI_KIND_UNIFIED } dxgi_kind;

typedef struct {
    char name[384];
    char driver_version[24]; /* "" if unknown */
    unsigned vendor_id, device_id;
    dxgi_kind kind;
    int64_t dedicated_bytes; /* on an APU, what the firmware carves out of RAM */
    int64_t shared_bytes;    /* the RAM that it may share */
} dxgi_gpu;

/* The hardware adapters, in the system's order. Returns how many there are. */
int dxgi_list_gpus(dxgi_gpu gpus[DXGI_MOST_GPUS]);

static inline int64_t dxgi_larger_pool(const dxgi_gpu *gpu) {
    return gpu->shared_bytes > gpu->dedicated_bytes ? gpu->shared_bytes : gpu->dedicated_bytes;
}

#endif
