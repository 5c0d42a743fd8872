/* A first-use comparison of tuned kernels with the portable ones, for chips and drivers that they
 * have never met. */
#ifndef KBIT_GPU_SELF_TEST_H
#define KBIT_GPU_SELF_TEST_H

#include "backends/gpu/gpu.h"

enum { GPU_TRIAL_ROW_COUNTS = 4, GPU_TRIAL_MOST_ROWS = 160 };

/* Tuned kernels that are switched off together. */
typedef struct {
    const char *name;
    /* As in gpu_backend; either may be NULL. They are asked with call->tier set to `tier`. */
    kbit_status (*matmul4)(gpu_device *device, const matmul_params *params, kbit_call *call);
    kbit_status (*int8_product)(gpu_device *device, const int8_product_params *params,
                                kbit_call *call);
    int32_t tier;
    /* Rows of x, up to GPU_TRIAL_MOST_ROWS, that between them reach every kernel; 0 ends them. */
    int64_t row_counts[GPU_TRIAL_ROW_COUNTS];
} gpu_family;

/* Runs a small product at each row count, in each type and direction that the family takes. If a
 * result differs beyond its type's rounding, or a tuned kernel fails to start, it logs a warning
 * that names `device_name` and clears *usable: the backend must then leave the family alone. An
 * error means that the portable kernels cannot run either. Call it last in `prepare`. */
kbit_status gpu_self_test(gpu_device *device, const char *device_name, const gpu_family *family,
                          bool *usable);

#endif
