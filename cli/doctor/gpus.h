/* The GPUs that the operating system shows, whether or not a runtime is installed. */
#ifndef KBIT_CLI_GPUS_H
#define KBIT_CLI_GPUS_H

#include "cli/doctor/inventory.h"

/* In order of PCI address, or on Windows in the system's. A fact that is not known is null, and a
 * sensor is left out. */
json_t *gpus_list(const char *sysroot);

/* Lists `device` under its GPU, and gives each the facts that only the other has. */
void gpus_attach_device(json_t *gpus, json_t *device);

/* Marks the GPU that `auto` picks when all of them work. Call it after attaching the devices. */
void gpus_mark_preferred(json_t *gpus);

/* The backend that serves that GPU's vendor. */
const char *gpu_backend(const json_t *gpu);

/* Its name, or else its vendor and PCI id. */
typedef struct {
    char text[128];
} gpu_title;
gpu_title gpu_title_of(const json_t *gpu);

/* The rest is between gpus.c and the file for each system, which also has gpus_list. */

typedef enum { GPU_AMD, GPU_NVIDIA, GPU_INTEL, GPU_OTHER } gpu_vendor;

gpu_vendor gpu_vendor_with_id(int64_t pci_id);

/* An entry with nothing else known. A negative `device_id` is unknown. */
json_t *gpu_create(gpu_vendor maker, int64_t device_id);

/* Set "unified" first. */
void gpu_set_memory(json_t *gpu, int64_t bytes);

/* The GPU that a device runs on, or NULL. */
json_t *gpus_find(json_t *gpus, const json_t *device);

#endif
