/* Products of a few rows, whose cost is reading the weights.
 *
 * A thread takes a band of consecutive rows of weights, which is one run of memory, and prefetches
 * the next band as it goes. 4-bit codes are decoded in registers in whatever order is cheapest;
 * the activations are put into that order once. */
#include "backends/cpu/product/product.h"

enum {
    BAND_ROWS = 16,
    MAX_STEP = 8 * MAX_LANES,
    SLICE_BYTES = 16 << 10, /* of activations, to stay in the first-level cache */

    MIN_TASK_WEIGHTS = 1 << 16,
};

typedef struct {
    const cpu_kernels *kernels;
    const cpu_dot4_kernel *kernel;
    const cpu_matrix_dot4_kernel *matrix; /* if the kernel is of that kind */
    cpu_products products;
    const cpu_product *product; /* the first, for what they share */
    bool swaps_pairs;
    int64_t row_bytes, shared_bytes, thread_bytes;
    char *scratch;
} dots_job;

static void choose_kernel(dots_job *job) {
    const cpu_kernels *kernels = job->kernels;
    const cpu_product *product = job->product;
    const cpu_matrix_dot4_kernel *matrix = &kernels->product.matrix_dot4_bf16;
    if (cpu_product_rounds(kernels, product)) {
        job->kernel = &kernels->product.rounded.dots;
    } else if (product->activations.dtype != KBIT_BF16) {
        job->kernel = &kernels->product.dot4_f32;
    } else if (matrix->dots.name) {
        job->matrix = matrix;
        job->kernel = &matrix->dots;
    } else {
        job->kernel = &kernels->product.dot4_bf16;
    }
}

static dots_job plan_codes4(const cpu_run *run, cpu_products products) {
    const cpu_product *product = products.each;
    const cpu_weight4 *weight = product->weights.data;
    dots_job job = {.kernels = run->kernels,
                    .products = products,
                    .product = product,
                    .swaps_pairs = weight->traits & TRAIT_LOW_NIBBLE_FIRST};
    choose_kernel(&job);
    const cpu_dot4_kernel *kernel = job.kernel;
    if (product->m > kernel->max_rows || product->k % CODE_GROUP || product->k > MAX_USUAL_K ||
        !weight4_fits(weight, FLAT_TRAITS))
        return (dots_job){0};
    job.row_bytes = round_up(product->k, kernel->step) * dtype_bytes(kernel->dtype);
    job.shared_bytes = product->m * job.row_bytes;
    int64_t row_scales = 0;
    for (int64_t i = 0; i < products.count; i++)
        row_scales =
            max64(row_scales,
                  product->k >> weight4_scale_shift(products.each[i].weights.data, product->k));
    scratch_part(&job.thread_bytes, (BAND_ROWS * row_scales + MAX_LANES) * (int64_t)sizeof(float));
    return job;
}

cpu_product_plan cpu_dots_plan(const cpu_run *run, cpu_products products) {
    const cpu_product *product = products.each;
    cpu_product_plan plan = {0};
    if (product->weights.transposed || product->k == 0)
        return plan;
    if (product->weights.kind == OPERAND_CODES4) {
        const dots_job job = plan_codes4(run, products);
        plan.kernel = job.kernel ? job.kernel->name : NULL;
        plan.scratch_bytes = job.shared_bytes + run->threads * job.thread_bytes;
        plan.form = (cpu_input_form){job.kernel, job.swaps_pairs};
    } else if (product->weights.kind == OPERAND_INT8) {
        if (product->m <= DOT_ROWS)
            plan.kernel = run->kernels->product.dot_int8.name;
    }
    return plan;
}

static void arrange_step(const dots_job *job, void *arranged, int64_t row, int64_t at) {
    const cpu_operand *x = &job->product->activations;
    const int64_t count = min64(job->kernel->step, job->product->k - at);
    float values[MAX_STEP];
    job->kernels->values.widen(values, input_at(x->data, x->dtype, x->first + row * x->stride + at),
                               x->dtype, count);
    memset(values + count, 0, (size_t)(job->kernel->step - count) * sizeof *values);
    /* The kernels take the high nibble first, so the other order swaps its factors instead. */
    for (int64_t i = 0; job->swaps_pairs && i < count; i += 2) {
        const float even = values[i];
        values[i] = values[i + 1];
        values[i + 1] = even;
    }
    job->kernel->arrange(arranged, values);
}

/* Rows go in sets of DOT_ROWS, each laid out as cpu_dot4.x. */
static void arrange_for_vectors(const void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const dots_job *job = context;
    const int64_t step = job->kernel->step;
    for (int64_t row = 0; row < job->product->m; row++) {
        const int64_t set = row - row % DOT_ROWS;
        const int64_t set_rows = min64(DOT_ROWS, job->product->m - set);
        for (int64_t at = first * step; at < end * step; at += step)
            arrange_step(job,
                         output_at(job->scratch + set * job->row_bytes, job->kernel->dtype,
                                   at * set_rows + (row - set) * step),
                         row, at);
    }
}

static void arrange_for_matrix(const void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const dots_job *job = context;
    const int64_t rows = job->product->m;
    const int64_t words = job->kernel->step * dtype_bytes(job->kernel->dtype) / 4;
    _Alignas(CACHE_LINE) uint32_t arranged[MAX_LANES][MAX_STEP];
    for (int64_t step = first; step < end; step++) {
        for (int64_t row = 0; row < rows; row++)
            arrange_step(job, arranged[row], row, step * job->kernel->step);
        job->kernels->values.transpose((uint32_t *)job->scratch + step * words * rows, rows,
                                       arranged, MAX_STEP, rows, words);
    }
}

static void prefetch_scales(const cpu_weight4 *weight, int64_t first, int64_t values) {
    const int64_t per_line = weight->scales ? CACHE_LINE / (int64_t)sizeof(float) : CACHE_LINE;
    for (int64_t at = 0; at < values; at += per_line << weight->block_shift)
        weight4_prefetch_scale(weight, first + at);
}

static void multiply_codes4_band(const dots_job *job, const cpu_product *product,
                                 const cpu_sums *sums, float *scales) {
    const cpu_dot4_kernel *kernel = job->kernel;
    const cpu_weight4 *weight = product->weights.data;
    const int64_t k = product->k;
    const int scale_shift = weight4_scale_shift(weight, k);
    const int64_t first = product->weights.first + sums->column * k;
    const int64_t band_values = sums->columns * k;
    const bool stay_nested = job->matrix && !weight->scales && !weight->traits &&
                             weight->block_shift == job->matrix->nested_block_shift &&
                             sums->columns == MAX_LANES && k % kernel->step == 0;
    if (!stay_nested) {
        const int64_t count = band_values >> scale_shift;
        cpu_decode_scales(job->kernels, scales, weight, first, scale_shift, count);
        memset(scales + count, 0, MAX_LANES * sizeof *scales);
    }
    prefetch_scales(weight, first + band_values, band_values);
    const bool is_last = sums->column + 2 * sums->columns > product->n;
    const uint8_t *upcoming = weight->codes + (first + (is_last ? 0 : band_values)) / 2;
    cpu_dot4 dot = {.values = weight->values,
                    .code_stride = k / 2,
                    .scale_stride = k >> scale_shift,
                    .scale_shift = scale_shift,
                    .rows = sums->columns,
                    .sums_stride = sums->stride,
                    .nested = stay_nested ? weight : NULL,
                    .first_block = first >> weight->block_shift};
    const int64_t set_rows = job->matrix ? product->m : DOT_ROWS;
    for (int64_t set = 0; set < product->m; set += set_rows) {
        dot.x_rows = (int)min64(set_rows, product->m - set);
        dot.sums = (float *)sums->values + set * sums->stride;
        /* A power of two, so that a slice starts a block or lies within one. */
        const int64_t slice = job->matrix ? k
                                          : SLICE_BYTES / dtype_bytes(kernel->dtype) /
                                                (dot.x_rows > 2 ? DOT_ROWS : dot.x_rows);
        for (int64_t at = 0; at < k; at += slice) {
            dot.codes = weight->codes + (first + at) / 2;
            dot.scales = scales + (at >> scale_shift);
            dot.k = min64(slice, k - at);
            dot.x = input_at(job->scratch + set * job->row_bytes, kernel->dtype, at * dot.x_rows);
            dot.upcoming = upcoming + at * dot.rows / 2;
            kernel->multiply(&dot);
        }
    }
}

static void multiply_int8_band(const dots_job *job, const cpu_sums *sums) {
    const cpu_operand *x = &job->product->activations;
    const cpu_operand *w = &job->product->weights;
    for (int64_t i = 0; i < sums->columns; i++)
        job->kernels->product.dot_int8.multiply(
            (int32_t *)sums->values + i, sums->stride, (const int8_t *)x->data + x->first,
            x->stride, (int)sums->rows,
            (const int8_t *)w->data + w->first + (sums->column + i) * w->stride, job->product->k);
}

static void multiply_bands(const void *context, int64_t first, int64_t end, int thread) {
    const dots_job *job = context;
    union {
        float real[MAX_LANES * BAND_ROWS];
        int32_t whole[MAX_LANES * BAND_ROWS];
    } values;
    if (job->matrix)
        job->matrix->begin((int)job->product->m);
    for (int64_t band = first; band < end; band++) {
        int64_t column;
        const cpu_product *product = cpu_find_block(job->products, BAND_ROWS, band, &column);
        const cpu_sums sums = {.values = &values,
                               .stride = BAND_ROWS,
                               .rows = product->m,
                               .column = column,
                               .columns = min64(BAND_ROWS, product->n - column)};
        memset(&values, 0, (size_t)product->m * BAND_ROWS * sizeof(float));
        if (job->kernel)
            multiply_codes4_band(
                job, product, &sums,
                (float *)(job->scratch + job->shared_bytes + thread * job->thread_bytes));
        else
            multiply_int8_band(job, &sums);
        cpu_add_low_rank(job->kernels, product, &sums);
        product->finish(product->context, &sums);
    }
    if (job->matrix)
        job->matrix->end();
}

void cpu_dots_run(const cpu_run *run, cpu_products products, char *scratch) {
    const cpu_product *product = products.each;
    dots_job job = {.kernels = run->kernels, .products = products, .product = product};
    if (product->weights.kind == OPERAND_CODES4)
        job = plan_codes4(run, products);
    job.scratch = scratch;
    if (job.kernel)
        cpu_parallel(run, ceil_div(product->k, job.kernel->step),
                     grain_for(product->m * job.kernel->step),
                     job.matrix ? arrange_for_matrix : arrange_for_vectors, &job);
    cpu_parallel(run, cpu_column_blocks(products, BAND_ROWS),
                 ceil_div(MIN_TASK_WEIGHTS, BAND_ROWS * product->k), multiply_bands, &job);
}
