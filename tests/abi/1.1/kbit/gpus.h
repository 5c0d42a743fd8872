/* The GPUs that the operating system shows, whether or not a plugin or a vendor's runtime is
 * installed. Since ABI 1.1. */
#ifndef KBIT_GPUS_H
#define KBIT_GPUS_H

#include "kbit/context.h"

KBIT_BEGIN_DECLS

/* One physical GPU of AMD, NVIDIA or Intel. An unknown text is "", and an unknown figure is -1. A
 * device that runs on it has its bus_id, except that a partition has another PCI function. */
typedef struct kbit_gpu_info {
    size_t struct_size;
    const char *vendor;  /* "amd", "nvidia" or "intel" */
    const char *backend; /* that serves this vendor: "hip", "cuda" or "xpu" */
    const char *name;
    const char *arch;   /* AMD's real chip, whatever HSA_OVERRIDE_GFX_VERSION says */
    const char *bus_id; /* "0000:03:00.0"; Windows gives none */
    const char *pci_id; /* "1002:1586" */
    const char *driver; /* "amdgpu" */
    const char *driver_version;
    const char *render_node; /* "/dev/dri/renderD128" */
    kbit_device_kind kind;   /* 0 if only its runtime can tell */
    int32_t partitions;      /* AMD on Linux: how many devices it makes; 0 without access to it */
    int64_t compute_units;
    int64_t wave_size;
    int64_t memory_total;     /* bytes that it can use: of an integrated GPU, the larger pool */
    int64_t memory_dedicated; /* its own, or what the firmware carves out of RAM */
    int64_t memory_shared;    /* the RAM that it may share */
    int64_t advised_budget;   /* as in kbit_device_info */
    const kbit_device_usage *usage; /* what the system shows now; never NULL */
} kbit_gpu_info;

/* `gpu` and all that it points to live until the function returns. A field that is newer than the
 * library is zero. */
typedef void (*kbit_gpu_fn)(void *user, const kbit_gpu_info *gpu);

/* Calls `visit` for each GPU, in order of PCI address, or on Windows in the system's. It loads no
 * plugin and opens no device, but reading the sensors of a hung GPU can block. */
KBIT_API kbit_status kbit_list_gpus(kbit_context *context, kbit_gpu_fn visit, void *user);

KBIT_END_DECLS

#endif
