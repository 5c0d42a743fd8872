/* int8 codes by row and by column, and their outliers. */
#include "backends/cpu/ops/int8_codec.h"

#include "backends/cpu/ops/ops.h"

enum { STRIP_COLUMNS = 256 }; /* one task's share of a pass down the columns */

#define NO_OUTLIERS (F32_INFINITY + 1U)

typedef struct {
    const cpu_kernels *kernels;
    const kbit_int8_quantize_args *args;
    uint32_t limit;
} quantize_job;

static quantize_job job_for(const cpu_run *run, const kbit_int8_quantize_args *args) {
    const uint32_t limit = f32_magnitude_bits((float)args->threshold);
    return (quantize_job){run->kernels, args, limit ? limit : NO_OUTLIERS};
}

static cpu_int8_span read_span(const quantize_job *job, float *buffer, int64_t row, int64_t column,
                               int64_t most) {
    const kbit_int8_quantize_args *args = job->args;
    const int64_t count = min64(most, args->columns - column);
    return (cpu_int8_span){
        as_f32(job->kernels, buffer, args->x, args->dtype, row * args->ld_x + column, count), count,
        job->limit};
}

static void mark_strips(const void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const quantize_job *job = context;
    const int64_t last = min64(end * STRIP_COLUMNS, job->args->columns);
    float buffer[SPAN_VALUES];
    for (int64_t row = 0; row < job->args->rows; row++)
        for (int64_t at = first * STRIP_COLUMNS; at < last; at += SPAN_VALUES)
            job->kernels->int8.mark_outliers(
                job->args->outliers + at,
                read_span(job, buffer, row, at, min64(SPAN_VALUES, last - at)));
}

static void for_each_strip(const cpu_run *run, const quantize_job *job, cpu_tasks tasks) {
    cpu_parallel(run, ceil_div(job->args->columns, STRIP_COLUMNS),
                 grain_for(job->args->rows * STRIP_COLUMNS), tasks, job);
}

static void mark_outliers(const cpu_run *run, const quantize_job *job) {
    if (!job->args->outliers)
        return;
    memset(job->args->outliers, 0, (size_t)job->args->columns);
    if (job->limit != NO_OUTLIERS)
        for_each_strip(run, job, mark_strips);
}

static void quantize_rows(const void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const quantize_job *job = context;
    const kbit_int8_quantize_args *args = job->args;
    float buffer[SPAN_VALUES];
    for (int64_t row = first; row < end; row++) {
        int64_t largest = 0;
        for (int64_t at = 0; at < args->columns; at += SPAN_VALUES)
            largest = max64(
                largest, job->kernels->int8.largest(read_span(job, buffer, row, at, SPAN_VALUES)));
        args->absmax[row] = absmax_from_bits((uint32_t)largest);
        for (int64_t at = 0; at < args->columns; at += SPAN_VALUES)
            job->kernels->int8.encode(args->codes + row * args->ld_codes + at,
                                      read_span(job, buffer, row, at, SPAN_VALUES),
                                      args->absmax[row],
                                      job->limit == NO_OUTLIERS ? NULL : args->outliers + at);
    }
}

static void quantize_strips(const void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const quantize_job *job = context;
    const kbit_int8_quantize_args *args = job->args;
    const int64_t last = min64(end * STRIP_COLUMNS, args->columns);
    float buffer[SPAN_VALUES];
    for (int64_t at = first * STRIP_COLUMNS; at < last; at += SPAN_VALUES) {
        const int64_t count = min64(SPAN_VALUES, last - at);
        uint32_t largest[SPAN_VALUES] = {0};
        for (int64_t row = 0; row < args->rows; row++)
            job->kernels->int8.largest_by_column(largest, read_span(job, buffer, row, at, count));
        for (int64_t i = 0; i < count; i++)
            args->absmax[at + i] = absmax_from_bits(largest[i]);
        for (int64_t row = 0; row < args->rows; row++)
            job->kernels->int8.encode_by_column(args->codes + row * args->ld_codes + at,
                                                read_span(job, buffer, row, at, count),
                                                args->absmax + at);
    }
}

void cpu_int8_quantize_run(const cpu_run *run, const kbit_int8_quantize_args *args) {
    const quantize_job job = job_for(run, args);
    mark_outliers(run, &job);
    if (args->axis == KBIT_PER_ROW)
        cpu_parallel(run, args->rows, grain_for(args->columns), quantize_rows, &job);
    else
        for_each_strip(run, &job, quantize_strips);
}

kbit_status cpu_int8_quantize(void *device, const kbit_int8_quantize_args *args, kbit_call *call) {
    const cpu_run run = cpu_run_begin(device, call);
    if (!call->query)
        cpu_int8_quantize_run(&run, args);
    return KBIT_OK;
}

kbit_status cpu_int8_outliers(void *device, const kbit_int8_outliers_args *args, kbit_call *call) {
    const cpu_run run = cpu_run_begin(device, call);
    if (call->query)
        return KBIT_OK;
    const kbit_int8_quantize_args input = {.dtype = args->dtype,
                                           .rows = args->rows,
                                           .columns = args->columns,
                                           .threshold = args->threshold,
                                           .x = args->x,
                                           .ld_x = args->ld_x,
                                           .outliers = args->outliers};
    const quantize_job job = job_for(&run, &input);
    mark_outliers(&run, &job);
    int64_t count = 0;
    for (int64_t column = 0; column < args->columns; column++) {
        if (args->outliers[column] && args->indices)
            args->indices[count] = column;
        count += args->outliers[column];
    }
    if (args->count)
        *args->count = count;
    return KBIT_OK;
}

typedef struct {
    const cpu_kernels *kernels;
    const kbit_int8_dequantize_args *args;
} dequantize_job;

static void dequantize_rows(const void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const dequantize_job *job = context;
    const kbit_int8_dequantize_args *args = job->args;
    float values[SPAN_VALUES];
    for (int64_t row = first; row < end; row++) {
        for (int64_t at = 0; at < args->columns; at += SPAN_VALUES) {
            const int64_t count = min64(SPAN_VALUES, args->columns - at);
            job->kernels->int8.decode(values, args->codes + row * args->ld_codes + at, count,
                                      args->absmax + (args->axis == KBIT_PER_ROW ? row : at),
                                      args->axis);
            job->kernels->values.narrow(output_at(args->y, args->dtype, row * args->ld_y + at),
                                        args->dtype, values, count);
        }
    }
}

kbit_status cpu_int8_dequantize(void *device, const kbit_int8_dequantize_args *args,
                                kbit_call *call) {
    const cpu_run run = cpu_run_begin(device, call);
    if (!call->query)
        cpu_parallel(&run, args->rows, grain_for(args->columns), dequantize_rows,
                     &(dequantize_job){run.kernels, args});
    return KBIT_OK;
}
