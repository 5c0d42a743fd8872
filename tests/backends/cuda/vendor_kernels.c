/* The kernels of the vendor route, compiled for the host. */
#define KB_DIALECT_HEADER "tests/backends/cuda/serial_dialect.h"
#include "backends/cuda/vendor/kernels.cu" // NOLINT(bugprone-suspicious-include)

#include "tests/backends/cuda/vendor_kernels.h"

/* The threads that share the code values run once beforehand. Every kernel may run twice. */
void run_serially(const void *kernel, uint32_t groups, const void *params) {
    void (*body)(const void *);
    memcpy((void *)&body, (const void *)&kernel, sizeof body);
    serial.groups = groups;
    for (serial.group = serial.thread = 0; serial.thread < CODES4; serial.thread++)
        body(params);
    for (serial.group = 0; serial.group < groups; serial.group++)
        for (serial.thread = 0; serial.thread < GPU_GROUP; serial.thread++)
            body(params);
}
