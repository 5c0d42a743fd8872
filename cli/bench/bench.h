/* What the parts of kbit bench share: test data on the device, a timer, and the result rows. */
#ifndef KBIT_CLI_BENCH_H
#define KBIT_CLI_BENCH_H

#include <jansson.h>
#include <stdbool.h>

#include "check/numbers.h"
#include "check/try.h"
#include "kbit/checkpoint.h"

/* The default of transformers. */
#define INT8_THRESHOLD 6.0

/* Random data, each pool several times the size of the cache. */
typedef enum { POOL_VALUES, POOL_BYTES, POOL_SCALES, POOL_OUTPUT, POOL_COUNT } pool_id;

typedef struct {
    kbit_device *device;
    kbit_device_info info;
    kbit_dtype dtype;
    kbit_exec exec; /* with a side stream, if there is one, and the workspace so far */
    kbit_event *start, *end;
    uint8_t *pools[POOL_COUNT];
    size_t taken[POOL_COUNT];
    size_t pool_bytes;
    double copy_rate; /* bytes read and written each second */
    bool used_graphs;
    json_t *results; /* an array with --json; NULL prints each row instead */
} bench;

/* Allocates the pools and measures the copy rate. On failure, close it all the same. */
kbit_status bench_open(bench *b, kbit_device *device, kbit_dtype dtype);
void bench_close(bench *b);

/* The next `bytes` of a pool, so that successive calls use different memory. */
void *bench_take(bench *b, pool_id pool, size_t bytes);

typedef struct {
    const char *kernel;
    double seconds; /* for one call */
    double bytes;   /* that a call must read and write */
    double flops;   /* 0 unless it is a product */
} bench_result;

/* Makes the workspace as large as the plan asks. */
kbit_status bench_lend(bench *b, const kbit_plan *plan);

/* Lends the op its workspace and runs it, or with a plan only asks about it. */
kbit_status bench_call(bench *b, kbit_op op, const void *args, kbit_plan *plan);

/* Makes call number `index` of a series through bench_call. */
typedef kbit_status (*bench_step)(bench *b, const void *work, int64_t index, kbit_plan *plan);

/* Sets the kernel and the median time of a call, starting each series with a cold cache. A series
 * has `calls` calls; with `may_shorten`, fewer if they are slow. */
kbit_status bench_time(bench *b, bench_step step, const void *work, int64_t calls, bool may_shorten,
                       bench_result *result);

void bench_print_heading(const bench *b, const char *first, const char *last);

/* Prints the row, or adds it to the results with `fields`, which it takes over. */
void bench_report(const bench *b, const char *label, const bench_result *result, const char *last,
                  json_t *fields);
json_t *bench_result_json(const bench *b, const bench_result *result, json_t *fields);

/* An op on `k` values has m = n = 1. */
typedef struct {
    kbit_op op;
    int64_t m, n, k;
    const int64_t *offsets; /* for the grouped product */
} bench_workload;

/* The step for a bench_workload that is a product, with new weights from the pools each time. */
kbit_status bench_product_step(bench *b, const void *work, int64_t index, kbit_plan *plan);

kbit_status bench_ops(bench *b);

/* Adds its own keys to `document`. A layer with a wrong result is counted, not an error. */
kbit_status bench_model(bench *b, kbit_checkpoint *checkpoint, int64_t rows, json_t *document,
                        int64_t *wrong_layers);

#endif
