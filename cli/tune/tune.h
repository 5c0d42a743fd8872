/* The parts of `kbit tune`. */
#ifndef KBIT_CLI_TUNE_H
#define KBIT_CLI_TUNE_H

#include "cli/bench/bench.h"
#include "common/platform/route_profile.h"

/* One op in one type of activations. */
typedef struct {
    kbit_op op;
    kbit_dtype dtype; /* 0 for int8 */
} tuned_product;

enum { TUNED_PRODUCTS = 7, TUNED_SHAPES = 3, FEWEST_TUNED_ROWS = 8, MOST_TUNED_ROWS = 4096 };
extern const tuned_product tuned_products[TUNED_PRODUCTS];

/* Both routes at one count of rows, summed over the weights that reach one family of kernels. */
typedef struct {
    char kernel[ROUTE_NAME_SIZE];
    int weights;
    double fused, vendor; /* seconds */
} route_timing;

/* timing.c. Gives the number of families; none if the device has one route for that product. */
kbit_status tune_time_rows(bench *b, tuned_product product, int64_t rows,
                           route_timing timings[TUNED_SHAPES], int *count);

/* The name of the vendor route's kernel; NULL if the device has only one route. */
const char *tune_vendor_kernel(kbit_device *device);

/* The context's cache folder. */
const char *tune_cache_folder(kbit_device *device);

/* store_posix.c or store_windows.c: makes the folder, and replaces the file in one step. On failure
 * it returns false and sets errno. */
bool tune_store(const route_profile *profile);

#endif
