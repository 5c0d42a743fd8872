/* The crossovers that `kbit tune` has measured, in one file for each model of GPU. The command
 * writes it, and a plugin with two routes follows it. It is text:
 *
 *     kbit 0.1.0 routes
 *     matmul4 bf16 mma_gemm 192
 *     int8_linear int8 wgmma_tile any
 *     end
 *
 * A line gives the most rows for which the kernels whose names start so are kept. */
#ifndef KBIT_COMMON_ROUTE_PROFILE_H
#define KBIT_COMMON_ROUTE_PROFILE_H

#include <stdbool.h>
#include <stdio.h>

#include "kbit/ops.h"

#define ROUTE_ANY_ROWS INT64_MAX
/* Takes the path and the fault. */
#define ROUTE_PROFILE_WARNING "%s %s, so it is ignored; run `kbit tune` again, or delete it"

enum { ROUTE_MOST_LIMITS = 96, ROUTE_NAME_SIZE = 48, ROUTE_PATH_SIZE = 4096 };

typedef struct {
    kbit_op op;
    kbit_dtype dtype; /* 0 for int8 */
    char kernel[ROUTE_NAME_SIZE];
    int64_t most_rows;
} route_limit;

typedef struct {
    char path[ROUTE_PATH_SIZE]; /* "" without a cache folder */
    const char *fault;          /* why a file that is there is ignored, or NULL */
    int count;
    route_limit limits[ROUTE_MOST_LIMITS];
} route_profile;

/* Sets the path, and no limits. Only the device's backend, arch and name are read. */
void route_profile_start(route_profile *profile, const char *cache_folder,
                         const kbit_device_info *device);

/* The same, and then reads the file if there is one. */
void route_profile_load(route_profile *profile, const char *cache_folder,
                        const kbit_device_info *device);
void route_profile_print(const route_profile *profile, FILE *file);

/* The limit with the longest name that the kernel's starts with; NULL if there is none. */
const route_limit *route_profile_find(const route_profile *profile, kbit_op op, kbit_dtype dtype,
                                      const char *kernel);

const char *route_dtype_name(kbit_dtype dtype);

#endif
