/* The GPUs of kbit_list_gpus as JSON, joined to the devices that run on them. */
#ifndef KBIT_CLI_GPUS_H
#define KBIT_CLI_GPUS_H

#include "cli/inventory/devices.h"

/* A fact that is not known is null, and a figure is left out. NULL if memory ran out. */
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

/* The GPU that a device runs on, or NULL. Each system has its own. */
json_t *gpus_find(json_t *gpus, const json_t *device);

#endif
