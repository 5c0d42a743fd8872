/* kbit bench MODEL: verifies and times every quantized layer, one shape at a time. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "cli/bench/layer.h"
#include "cli/support/experts.h"
#include "cli/support/output.h"
#include "cli/support/progress.h"

/* Layers are loaded in batches, so a model need not fit on the device. */
enum { BATCH_LAYERS = 256, BATCH_BYTES = 1 << 30, WRONG_LAYERS_NAMED = 10 };

typedef struct {
    bench *b;
    kbit_checkpoint *checkpoint;
    kbit_module_info *modules;
    int64_t count, done, wrong;
    int64_t rows;
    cli_progress progress;
    bench_result total;
    bench_result token; /* the same, with only the experts that one token reaches */
    int64_t experts, experts_per_token;
    double worst_error;
} model_run;

typedef struct {
    layer_buffers buffers;
    const kbit_layer *layers[BATCH_LAYERS];
    int count;
    bench_result sum; /* over all the batches of the shape */
    double worst_error;
} shape_run;

static bool is_expert(const kbit_module_info *module) {
    return cli_is_expert(module->name, module->rank);
}

/* How many experts a layer must have, to have this module. */
static int64_t experts_implied(const kbit_module_info *module) {
    const char *number = cli_expert_number(module->name);
    if (number)
        return smaller(strtoll(number, NULL, 10), INT32_MAX) + 1;
    return is_expert(module) ? module->shape[0] : 0;
}

static int compare_shapes(const kbit_module_info *a, const kbit_module_info *b) {
    const int64_t keys[][2] = {{is_expert(a), is_expert(b)},
                               {a->format, b->format},
                               {a->n, b->n},
                               {a->k, b->k},
                               {a->block_size, b->block_size},
                               {a->nested, b->nested},
                               {a->zero_points, b->zero_points},
                               {a->act_order, b->act_order}};
    for (int i = 0; i < COUNT_OF(keys); i++)
        if (keys[i][0] != keys[i][1])
            return keys[i][0] < keys[i][1] ? -1 : 1;
    return 0;
}

/* Sorts pointers to modules, whose place in their array is their number. */
static int compare_modules(const void *left, const void *right) {
    const kbit_module_info *a = *(const kbit_module_info *const *)left;
    const kbit_module_info *b = *(const kbit_module_info *const *)right;
    const int order = compare_shapes(a, b);
    return order ? order : (a > b) - (a < b);
}

static double worse(double a, double b) {
    return isnan(a) || a > b ? a : b;
}

static kbit_status layer_step(bench *b, const void *work, int64_t index, kbit_plan *plan) {
    const shape_run *shape = work;
    return layer_call(b, &shape->buffers, shape->layers[index], plan);
}

static kbit_status add_layer(model_run *run, shape_run *shape, const kbit_module_info *module) {
    bench *b = run->b;
    double error = 0.0;
    bool right = false;
    cli_progress_update(&run->progress, (uint64_t)run->done++, (uint64_t)run->count, module->name);
    TRY(kbit_layer_load(run->checkpoint, module - run->modules, b->device, b->dtype,
                        &shape->layers[shape->count]));
    TRY(layer_verify(b, &shape->buffers, shape->layers[shape->count++], &error, &right));
    if (!right && ++run->wrong <= WRONG_LAYERS_NAMED)
        cli_fail("%s differs from the product with its dequantized weights (relative error %.2g)",
                 module->name, error);
    shape->worst_error = worse(shape->worst_error, error);
    shape->sum.bytes += (double)module->bytes + (double)(run->rows * (module->n + module->k)) *
                                                    (double)kbit_dtype_size(b->dtype);
    shape->sum.flops += 2.0 * (double)run->rows * (double)(module->n * module->k);
    return KBIT_OK;
}

static kbit_status run_batch(model_run *run, shape_run *shape, const kbit_module_info **modules,
                             int64_t count) {
    bench_result timing = {0};
    kbit_status status = KBIT_OK;
    for (int64_t i = 0; i < count && !status; i++)
        status = add_layer(run, shape, modules[i]);
    if (!status)
        status = bench_time(run->b, layer_step, shape, count, false, &timing);
    shape->sum.kernel = timing.kernel;
    shape->sum.seconds += timing.seconds * (double)count;
    while (shape->count)
        kbit_layer_destroy(shape->layers[--shape->count]);
    return status;
}

static void report_shape(model_run *run, const shape_run *shape, const kbit_module_info *module,
                         int64_t count) {
    const bench_result each = {shape->sum.kernel, shape->sum.seconds / (double)count,
                               shape->sum.bytes / (double)count, shape->sum.flops / (double)count};
    const char *format = kbit_format_name(module->format);
    char label[96];
    char error[16];
    snprintf(label, sizeof label, "%4" PRId64 " of %-4s %" PRId64 "x%" PRId64 "%s", count, format,
             module->n, module->k, is_expert(module) ? " expert" : "");
    snprintf(error, sizeof error, "%.1e", shape->worst_error);
    bench_report(run->b, label, &each, error,
                 json_pack("{ss sI sI sI sb so}", "format", format, "n", (json_int_t)module->n, "k",
                           (json_int_t)module->k, "layers", (json_int_t)count, "experts",
                           is_expert(module), "error", cli_json_number(shape->worst_error)));
    run->total.seconds += shape->sum.seconds;
    run->total.bytes += shape->sum.bytes;
    run->total.flops += shape->sum.flops;
    const double share =
        is_expert(module) ? fmin(1, (double)run->experts_per_token / (double)run->experts) : 1;
    run->token.seconds += share * shape->sum.seconds;
    run->token.bytes += share * shape->sum.bytes;
    run->token.flops += share * shape->sum.flops;
    run->worst_error = worse(run->worst_error, shape->worst_error);
}

static kbit_status run_shape(model_run *run, const kbit_module_info **modules, int64_t count) {
    const kbit_module_info *module = modules[0];
    const int64_t batch = smaller(BATCH_LAYERS, (int64_t)(BATCH_BYTES / (module->bytes + 1)) + 1);
    shape_run shape = {0};
    kbit_status status =
        layer_buffers_create(run->b, &shape.buffers, run->rows, module->n, module->k);
    for (int64_t first = 0; first < count && !status; first += batch)
        status = run_batch(run, &shape, modules + first, smaller(batch, count - first));
    layer_buffers_destroy(run->b, &shape.buffers);
    if (!status)
        report_shape(run, &shape, module, count);
    return status;
}

static kbit_status run_shapes(model_run *run, const kbit_module_info **sorted) {
    for (int64_t i = 0; i < run->count; i++) {
        run->modules[i].struct_size = sizeof *run->modules;
        TRY(kbit_checkpoint_get_module(run->checkpoint, i, &run->modules[i]));
        sorted[i] = &run->modules[i];
        if (experts_implied(sorted[i]) > run->experts)
            run->experts = experts_implied(sorted[i]);
    }
    qsort((void *)sorted, (size_t)run->count, sizeof(void *), compare_modules);
    bench_print_heading(run->b, "layers (time of one)", "error");
    for (int64_t first = 0, end = 1; first < run->count; first = end++) {
        while (end < run->count && compare_shapes(sorted[first], sorted[end]) == 0)
            end++;
        TRY(run_shape(run, sorted + first, end - first));
    }
    return KBIT_OK;
}

static void report_token(const model_run *run, json_t *document) {
    if (run->rows != 1 || !run->experts || !run->experts_per_token)
        return;
    if (run->b->results) {
        json_t *counts = json_pack("{sI sI}", "experts", (json_int_t)run->experts,
                                   "experts_per_token", (json_int_t)run->experts_per_token);
        json_object_set_new(document, "token", bench_result_json(run->b, &run->token, counts));
        return;
    }
    char label[64];
    snprintf(label, sizeof label, "a token, %" PRId64 " of %" PRId64 " experts",
             run->experts_per_token, run->experts);
    bench_report(run->b, label, &run->token, "", NULL);
}

static void report_total(const model_run *run, json_t *document) {
    char label[64];
    char error[16];
    if (run->b->results) {
        json_object_update_new(
            document,
            json_pack("{sI so}", "rows", (json_int_t)run->rows, "total",
                      bench_result_json(run->b, &run->total,
                                        json_pack("{sI sI so}", "layers", (json_int_t)run->count,
                                                  "wrong_layers", (json_int_t)run->wrong, "error",
                                                  cli_json_number(run->worst_error)))));
        return;
    }
    snprintf(label, sizeof label, "%4" PRId64 " in total, m=%" PRId64, run->count, run->rows);
    snprintf(error, sizeof error, "%.1e", run->worst_error);
    bench_report(run->b, label, &run->total, error, NULL);
    cli_line(stdout, "%" PRId64 " of %" PRId64 " layers match their dequantized weights",
             run->count - run->wrong, run->count);
}

kbit_status bench_model(bench *b, kbit_checkpoint *checkpoint, int64_t rows, json_t *document,
                        int64_t *wrong_layers) {
    kbit_checkpoint_info info = {.struct_size = sizeof info};
    TRY(kbit_checkpoint_get_info(checkpoint, &info));
    model_run run = {.b = b,
                     .checkpoint = checkpoint,
                     .count = info.module_count,
                     .rows = rows,
                     .experts_per_token = info.experts_per_token,
                     .modules = calloc((size_t)info.module_count, sizeof *run.modules),
                     .progress = cli_progress_start("running", "layers")};
    const kbit_module_info **sorted = calloc((size_t)info.module_count, sizeof(void *));
    const kbit_status status = run.modules && sorted
                                   ? run_shapes(&run, sorted)
                                   : kbit_set_error(KBIT_ERROR_MEMORY, "out of memory");
    cli_progress_erase();
    if (!status) {
        report_token(&run, document);
        report_total(&run, document);
    }
    *wrong_layers = run.wrong;
    free((void *)sorted);
    free(run.modules);
    return status;
}
