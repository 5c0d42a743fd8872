/* What the plugin asks of the operating system. */
#ifndef KBIT_HIP_SYSTEM_H
#define KBIT_HIP_SYSTEM_H

#include "backends/hip/api.h"

/* Opens the HIP runtime for good: the copy that the process has loaded, whose pointers and streams
 * the application will pass, or else the first that is found. A failure sets the remedy. */
kbit_status system_open_runtime(const kbit_host *host, void **library, char path[HIP_PATH_SIZE]);

void *system_find_function(void *library, const char *name);

/* NULL if it is unset, or the process is setuid. */
const char *system_variable(const char *name);

/* Fails with the reason and the remedy if this process may not open the GPU's devices. */
kbit_status system_check_access(const kbit_host *host);

/* What the driver says of a GPU; a size is 0 if unknown. */
typedef struct {
    char chip[32]; /* "" if unknown */
    bool unified;
    uint64_t shared_bytes; /* of a unified GPU: the larger of its pools */
} system_gpu;

system_gpu system_describe_gpu(const kbit_host *host, const char *bus_id, const char *chip);

void system_read_usage(const kbit_host *host, const char *bus_id, kbit_device_usage *usage);

#endif
