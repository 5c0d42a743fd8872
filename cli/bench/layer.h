/* Runs loaded layers of one shape on fixed inputs, and checks them against their own weights. */
#ifndef KBIT_CLI_BENCH_LAYER_H
#define KBIT_CLI_BENCH_LAYER_H

#include "cli/bench/bench.h"
#include "kbit/checkpoint.h"

typedef struct {
    int64_t m, n, k;
    int64_t panel_rows;  /* of the weights, decoded at a time */
    void *x, *y, *panel; /* on the device */
    float *host_x, *host_y, *host_bias, *host_panel;
    void *transfer; /* host memory for values in the activations' type */
} layer_buffers;

/* On failure, destroy them all the same. */
kbit_status layer_buffers_create(const bench *b, layer_buffers *buffers, int64_t m, int64_t n,
                                 int64_t k);
void layer_buffers_destroy(const bench *b, layer_buffers *buffers);

kbit_status layer_call(bench *b, const layer_buffers *buffers, const kbit_layer *layer,
                       kbit_plan *plan);

/* `error` is |y - ref| / |ref| against the f64 product with the dequantized weights. */
kbit_status layer_verify(bench *b, const layer_buffers *buffers, const kbit_layer *layer,
                         double *error, bool *right);

#endif
