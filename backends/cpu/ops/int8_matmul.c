/* The int8 product, its rescaling, and the LLM.int8 layer that joins them. */
#include "backends/cpu/ops/int8_codec.h"
#include "backends/cpu/ops/ops.h"
#include "backends/cpu/product/product.h"

enum { OUTLIER_TERMS = 16 };

static cpu_operand int8_operand(const int8_t *codes, int64_t stride) {
    return (cpu_operand){.kind = OPERAND_INT8, .data = codes, .stride = stride};
}

static void store_product(const void *context, const cpu_sums *sums) {
    const kbit_int8_matmul_args *args = context;
    for (int64_t row = 0; row < sums->rows; row++)
        memcpy(args->product + (sums->row + row) * args->ld_product + sums->column,
               (const int32_t *)sums->values + row * sums->stride,
               (size_t)sums->columns * sizeof(int32_t));
}

kbit_status cpu_int8_matmul(void *device, const kbit_int8_matmul_args *args, kbit_call *call) {
    cpu_run run = cpu_run_begin(device, call);
    const cpu_product product = {
        .m = args->m,
        .n = args->n,
        .k = args->k,
        .activations = int8_operand(args->x, args->ld_x),
        .weights = int8_operand(args->w, args->ld_w),
        .finish = store_product,
        .context = args,
    };
    return cpu_products_op(&run, (cpu_products){&product, 1});
}

typedef struct {
    const kbit_int8_rescale_args *args;
    cpu_result result;
} rescale_job;

static void rescale_rows(const void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const rescale_job *job = context;
    const kbit_int8_rescale_args *args = job->args;
    float values[MAX_SUMS_COLUMNS];
    cpu_sums sums = {.values = values, .rows = 1};
    for (sums.row = first; sums.row < end; sums.row++) {
        for (sums.column = 0; sums.column < args->n; sums.column += MAX_SUMS_COLUMNS) {
            sums.columns = min64(MAX_SUMS_COLUMNS, args->n - sums.column);
            job->result.kernels->int8.rescale(
                values, args->product + sums.row * args->ld_product + sums.column, sums.columns,
                args->x_absmax[sums.row], args->w_absmax + sums.column);
            cpu_store_sums(&job->result, &sums);
        }
    }
}

kbit_status cpu_int8_rescale(void *device, const kbit_int8_rescale_args *args, kbit_call *call) {
    const cpu_run run = cpu_run_begin(device, call);
    const rescale_job job = {args,
                             {run.kernels, args->dtype, args->bias, args->y, args->ld_y, false}};
    if (!call->query)
        cpu_parallel(&run, args->m, grain_for(args->n), rescale_rows, &job);
    return KBIT_OK;
}

typedef struct {
    const kbit_int8_linear_args *args;
    cpu_result result;
    const float *x_absmax;
    const int32_t *outliers; /* the columns of x */
    int64_t outlier_count;
} linear_job;

/* Up to OUTLIER_TERMS outlier columns' share of the sums. */
static void add_outliers(const linear_job *job, const cpu_sums *sums, const int32_t *outliers,
                         int64_t terms) {
    const kbit_int8_linear_args *args = job->args;
    const cpu_kernels *kernels = job->result.kernels;
    float x[MAX_LANES][OUTLIER_TERMS];
    for (int64_t row = 0; row < sums->rows; row++)
        for (int64_t i = 0; i < terms; i++)
            x[row][i] =
                load_value(args->x, args->dtype, (sums->row + row) * args->ld_x + outliers[i]);
    float weights[OUTLIER_TERMS][BLEND_COLUMNS] = {{0}};
    for (int64_t at = 0; at < sums->columns; at += BLEND_COLUMNS) {
        const int64_t first = sums->column + at;
        const int64_t count = min64(BLEND_COLUMNS, sums->columns - at);
        int8_t codes[OUTLIER_TERMS][BLEND_COLUMNS];
        for (int64_t column = 0; column < count; column++) {
            const int8_t *w = args->w + (first + column) * args->ld_w;
            for (int64_t i = 0; i < terms; i++)
                codes[i][column] = w[outliers[i]];
        }
        for (int64_t i = 0; i < terms; i++)
            kernels->int8.decode(weights[i], codes[i], count, args->w_absmax + first,
                                 KBIT_PER_COLUMN);
        for (int64_t row = 0; row < sums->rows; row++)
            kernels->product.add_blend((float *)sums->values + row * sums->stride + at, count,
                                       weights, x[row], terms);
    }
}

static void finish_linear(const void *context, const cpu_sums *sums) {
    const linear_job *job = context;
    float rescaled[MAX_SUMS_COLUMNS];
    for (int64_t row = 0; row < sums->rows; row++) {
        int32_t *product = (int32_t *)sums->values + row * sums->stride;
        job->result.kernels->int8.rescale(rescaled, product, sums->columns,
                                          job->x_absmax[sums->row + row],
                                          job->args->w_absmax + sums->column);
        memcpy(product, rescaled, (size_t)sums->columns * sizeof *rescaled);
    }
    for (int64_t at = 0; at < job->outlier_count; at += OUTLIER_TERMS)
        add_outliers(job, sums, job->outliers + at, min64(OUTLIER_TERMS, job->outlier_count - at));
    cpu_store_sums(&job->result, sums);
}

kbit_status cpu_int8_linear(void *device, const kbit_int8_linear_args *args, kbit_call *call) {
    cpu_run run = cpu_run_begin(device, call);
    linear_job job = {.args = args,
                      .result = {run.kernels, args->dtype, args->bias, args->y, args->ld_y, false}};
    cpu_product product = {
        .m = args->m,
        .n = args->n,
        .k = args->k,
        .activations = int8_operand(NULL, args->k),
        .weights = int8_operand(args->w, args->ld_w),
        .finish = finish_linear,
        .context = &job,
    };
    const cpu_product_plan plan = cpu_product_plan_for(&run, &product);
    call->kernel = plan.kernel;
    int64_t bytes = 0;
    const int64_t product_at = scratch_part(&bytes, plan.scratch_bytes);
    const int64_t codes_at = scratch_part(&bytes, args->m * args->k);
    const int64_t absmax_at = scratch_part(&bytes, args->m * (int64_t)sizeof(float));
    const int64_t marks_at = scratch_part(&bytes, args->k);
    const int64_t outliers_at = scratch_part(&bytes, args->k * (int64_t)sizeof(int32_t));
    const kbit_status status = cpu_run_reserve(&run, bytes);
    if (status != KBIT_OK || call->query)
        return status;

    const kbit_int8_quantize_args quantize = {
        .dtype = args->dtype,
        .axis = KBIT_PER_ROW,
        .rows = args->m,
        .columns = args->k,
        .threshold = args->threshold,
        .x = args->x,
        .ld_x = args->ld_x,
        .codes = (int8_t *)(run.scratch + codes_at),
        .ld_codes = args->k,
        .absmax = (float *)(run.scratch + absmax_at),
        .outliers = (uint8_t *)(run.scratch + marks_at),
    };
    cpu_int8_quantize_run(&run, &quantize);
    int32_t *outliers = (int32_t *)(run.scratch + outliers_at);
    for (int32_t column = 0; column < args->k; column++)
        if (quantize.outliers[column])
            outliers[job.outlier_count++] = column;
    job.outliers = outliers;
    job.x_absmax = quantize.absmax;
    product.activations.data = quantize.codes;
    cpu_product_run(&run, &product, run.scratch + product_at);
    cpu_run_end(&run);
    return KBIT_OK;
}
