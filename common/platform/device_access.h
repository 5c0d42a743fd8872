/* Whether this process may open a GPU's device file, and what to do if not: for the plugins and the
 * doctor. Nothing is opened, since that can wake a GPU or hang. */
#ifndef KBIT_COMMON_DEVICE_ACCESS_H
#define KBIT_COMMON_DEVICE_ACCESS_H

#include <stdbool.h>

/* What gives a container each vendor's devices. */
#define AMD_CONTAINER_FLAGS "--device /dev/kfd --device /dev/dri"
#define INTEL_CONTAINER_FLAGS "--device /dev/dri"
#define NVIDIA_CONTAINER_FLAGS "--gpus all"

/* 0, or the errno that says why `file`, such as "/dev/kfd", cannot be read and written. */
int device_access_error(const char *sysroot, const char *file);

typedef struct {
    const char *reason; /* it follows the file's name */
    char remedy[400];
} access_advice;

/* For a file that cannot be opened. */
access_advice device_access_advise(const char *sysroot, const char *file,
                                   const char *container_flags);

/* For any other sign that a container was started without the GPU. */
access_advice advise_container(const char *sysroot, const char *reason, const char *flags);

bool in_container(const char *sysroot);

#endif
