#include "cli/bench/layer.h"

#include <math.h>
#include <stdlib.h>

#include "check/product.h"

enum { PANEL_VALUES = 1 << 22, VERIFIED_ROWS = 4, INT8_STEPS = 127 };

#define INPUT_STEP 0x1p-5

/* Multiples of one step up to 127 of them: every type holds them, and so does int8, so the same
 * tight bound serves each format. */
static void fill_input(const layer_buffers *buffers) {
    random_stream random = {0};
    for (int64_t i = 0; i < buffers->m * buffers->k; i++) {
        const double steps = rint(random_normal(&random) / INPUT_STEP);
        buffers->host_x[i] = (float)((i % buffers->k ? steps : INT8_STEPS) * INPUT_STEP);
    }
}

static void *host_floats(int64_t count) {
    return calloc((size_t)count + 1, sizeof(float));
}

kbit_status layer_buffers_create(const bench *b, layer_buffers *buffers, int64_t m, int64_t n,
                                 int64_t k) {
    const size_t value_bytes = kbit_dtype_size(b->dtype);
    const int64_t panel_rows = smaller(n, PANEL_VALUES / (k + 1) + 1);
    *buffers = (layer_buffers){.m = m,
                               .n = n,
                               .k = k,
                               .panel_rows = panel_rows,
                               .host_x = host_floats(m * k),
                               .host_y = host_floats(m * n),
                               .host_bias = host_floats(n),
                               .host_panel = host_floats(panel_rows * k),
                               .transfer = host_floats(m * (n > k ? n : k))};
    if (!buffers->host_x || !buffers->host_y || !buffers->host_bias || !buffers->host_panel ||
        !buffers->transfer)
        return kbit_set_error(KBIT_ERROR_MEMORY, "no memory for the activations; try fewer rows");
    TRY(kbit_alloc(b->device, KBIT_MEMORY_DEVICE, (size_t)(m * k) * value_bytes, &buffers->x));
    TRY(kbit_alloc(b->device, KBIT_MEMORY_DEVICE, (size_t)(m * n) * value_bytes, &buffers->y));
    TRY(kbit_alloc(b->device, KBIT_MEMORY_DEVICE, (size_t)(panel_rows * k) * sizeof(float),
                   &buffers->panel));
    fill_input(buffers);
    TRY(kbit_convert(buffers->transfer, b->dtype, buffers->host_x, KBIT_F32, m * k));
    return kbit_upload(b->device, buffers->x, buffers->transfer, (size_t)(m * k) * value_bytes,
                       b->exec.stream);
}

void layer_buffers_destroy(const bench *b, layer_buffers *buffers) {
    kbit_free(b->device, buffers->x);
    kbit_free(b->device, buffers->y);
    kbit_free(b->device, buffers->panel);
    free(buffers->host_x);
    free(buffers->host_y);
    free(buffers->host_bias);
    free(buffers->host_panel);
    free(buffers->transfer);
}

kbit_status layer_call(bench *b, const layer_buffers *buffers, const kbit_layer *layer,
                       kbit_plan *plan) {
    const kbit_layer_multiply_args *args =
        KBIT_ARGS(kbit_layer_multiply_args, .dtype = b->dtype, .m = buffers->m, .x = buffers->x,
                  .y = buffers->y);
    if (!plan)
        return kbit_layer_multiply(layer, args, &b->exec);
    *plan = (kbit_plan){.struct_size = sizeof *plan};
    TRY(kbit_layer_multiply_query(layer, args, &b->exec, plan));
    TRY(bench_lend(b, plan));
    return kbit_layer_multiply_query(layer, args, &b->exec, plan);
}

static kbit_status fetch_floats(const bench *b, const layer_buffers *buffers, float *values,
                                const void *memory, int64_t count) {
    TRY(kbit_download(b->device, buffers->transfer, memory,
                      (size_t)count * kbit_dtype_size(b->dtype), b->exec.stream));
    return kbit_convert(values, KBIT_F32, buffers->transfer, b->dtype, count);
}

static kbit_status fetch_panel(const bench *b, const layer_buffers *buffers,
                               const kbit_layer *layer, int64_t first, int64_t rows) {
    TRY(kbit_layer_decode(layer,
                          KBIT_ARGS(kbit_layer_decode_args, .dtype = KBIT_F32, .first_row = first,
                                    .rows = rows, .output = buffers->panel),
                          &b->exec));
    return kbit_download(b->device, buffers->host_panel, buffers->panel,
                         (size_t)(rows * layer->k) * sizeof(float), b->exec.stream);
}

typedef struct {
    double tolerance, error_squares, squares;
    bool each_close;
} comparison;

/* The rows checked are spread evenly, and end with the last. */
static void compare_column(const layer_buffers *buffers, element_type type, int64_t column,
                           const float *weights, double bias, comparison *sums) {
    const int64_t stride = blocks_of(buffers->m, VERIFIED_ROWS);
    for (int64_t row = buffers->m - 1; row >= 0; row -= stride) {
        double slack;
        const double want = product_sum(sums->tolerance, buffers->host_x + row * buffers->k,
                                        weights, buffers->k, bias, &slack);
        const double off = buffers->host_y[row * buffers->n + column] - want;
        sums->each_close &= fabs(off) <= slack + element_spacing(type, want);
        sums->error_squares += off * off;
        sums->squares += want * want;
    }
}

/* LLM.int8 holds the input exactly, unless its threshold takes some of it for outliers. */
static bool rounds_input(const kbit_layer *layer, kbit_activations activations) {
    if (layer->format == KBIT_FORMAT_INT8)
        return layer->int8_threshold > 0 && layer->int8_threshold <= INT8_STEPS * INPUT_STEP;
    return activations == KBIT_ACTIVATIONS_INT8;
}

kbit_status layer_verify(bench *b, const layer_buffers *buffers, const kbit_layer *layer,
                         double *error, bool *right) {
    const element_type type = (element_type)b->dtype;
    const int64_t outputs = buffers->m * layer->n;
    kbit_context_options options = {.struct_size = sizeof options};
    TRY(kbit_context_get_options(kbit_device_context(b->device), &options));
    const bool may_round = rounds_input(layer, options.activations);
    comparison sums = {.tolerance = may_round ? PRODUCT_INT8_TOLERANCE : product_tolerance(type),
                       .each_close = true};
    kbit_plan plan;
    TRY(layer_call(b, buffers, layer, &plan));
    TRY(kbit_fill(b->device, buffers->y, FILL_NAN, (size_t)outputs * element_size(type),
                  b->exec.stream));
    TRY(layer_call(b, buffers, layer, NULL));
    TRY(fetch_floats(b, buffers, buffers->host_y, buffers->y, outputs));
    if (layer->bias)
        TRY(fetch_floats(b, buffers, buffers->host_bias, layer->bias, layer->n));
    for (int64_t first = 0; first < layer->n; first += buffers->panel_rows) {
        const int64_t rows = smaller(buffers->panel_rows, layer->n - first);
        TRY(fetch_panel(b, buffers, layer, first, rows));
        for (int64_t i = 0; i < rows; i++)
            compare_column(buffers, type, first + i, buffers->host_panel + i * layer->k,
                           layer->bias ? buffers->host_bias[first + i] : 0.0, &sums);
    }
    *error = sums.error_squares == 0.0 ? 0.0 : sqrt(sums.error_squares / sums.squares);
    *right = sums.each_close && (layer->n < PRODUCT_ENOUGH_SAMPLES || *error <= sums.tolerance);
    return KBIT_OK;
}
