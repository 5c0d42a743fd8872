/* Products of a few rows, whose cost is reading the weights.
 *
 * A thread takes a band of consecutive rows of weights, which is one run of memory, and prefetches
 * the next band as it goes. Codes are decoded in registers in whatever order is cheapest;
 * the activations are put into that order once. */
#include "backends/cpu/product/dots.h"

enum {
    BAND_ROWS = 16,
    SLICE_BYTES = 20 << 10, /* of activations, to stay in the first-level cache */
    MIN_TASK_WEIGHTS = 1 << 16,
    DOTS_THREADS_SCRATCH = 48 << 20,
};

typedef struct {
    const cpu_kernels *kernels;
    cpu_products products;
    dots_input input;
    int64_t zeros_at, thread_bytes; /* a thread's scratch starts with the scales of a band */
} dots_job;

static dots_job plan_job(const cpu_run *run, cpu_products products) {
    dots_job job = {.kernels = run->kernels, .products = products};
    if (products.each->weights.kind != OPERAND_CODES4)
        return job;
    job.input = cpu_dots_input_for(run->kernels, products.each);
    int64_t row_scales = 0;
    bool has_zeros = false;
    for (int64_t i = 0; i < products.count; i++) {
        const cpu_weight4 *weight = products.each[i].weights.data;
        row_scales = max64(row_scales, weight4_grid_of(weight, products.each->k).per_row);
        has_zeros |= weight->traits & TRAIT_ZERO_POINTS;
    }
    const int64_t bytes = (BAND_ROWS * row_scales + SPARE_SCALES) * (int64_t)sizeof(float);
    scratch_part(&job.thread_bytes, bytes);
    job.zeros_at = scratch_part(&job.thread_bytes, has_zeros ? bytes : 0);
    return job;
}

/* With very many threads and scales, their buffers would pass the limit on scratch. */
static int threads_for(const cpu_run *run, const dots_job *job) {
    return (int)min64(run->threads, DOTS_THREADS_SCRATCH / max64(job->thread_bytes, 1));
}

/* A power of two, so that a slice starts a block or lies within one. */
static int64_t slice_steps(const cpu_dot4_kernel *kernel, int x_rows) {
    int64_t steps = 1;
    while (2 * steps * kernel->step_bytes * x_rows <= SLICE_BYTES)
        steps *= 2;
    return steps;
}

/* What each call for a band starts from. The calls change `dot` in place, since a copy would have
 * to wait for the stores that made it. */
typedef struct {
    const cpu_weight4 *weight;
    const uint8_t *codes, *upcoming;
    const float *scales;
    float *sums;
    int64_t first_block;
    cpu_dot4 dot;
} weight_band;

static void aim_at_sums(weight_band *band, int64_t row, int64_t rows) {
    band->dot.x_rows = (int)rows;
    band->dot.sums = band->sums + row * BAND_ROWS;
    band->dot.scales = band->scales;
}

static void multiply_set(const dots_input *input, const dots_rows *rows, weight_band *band,
                         int64_t row) {
    const cpu_dot4_kernel *kernel = rows->kernel;
    const int64_t k = input->product->k;
    cpu_dot4 *dot = &band->dot;
    aim_at_sums(band, row, min64(rows->set_rows, input->product->m - row));
    dot->x = input->scratch + rows->at + row * rows->row_bytes;
    const int64_t steps = slice_steps(kernel, dot->x_rows);
    const int64_t slice = rows->is_sliced ? steps * kernel->step : k;
    for (int64_t at = 0; at < k; at += slice) {
        if (at)
            dot->x = (const char *)dot->x + steps * kernel->step_bytes * dot->x_rows;
        dot->codes = band->codes + weight4_bytes(band->weight, at);
        dot->scales = band->scales + (at >> dot->scale_shift);
        dot->first_block = band->first_block + (at >> dot->scale_shift);
        dot->k = min64(slice, k - at);
        dot->upcoming = band->upcoming + weight4_bytes(band->weight, at * dot->rows);
        kernel->multiply(dot);
    }
}

static void multiply_sets(const dots_input *input, weight_band *band) {
    const int64_t m = input->product->m;
    for (int64_t row = 0; row < m; row += input->all.set_rows) {
        const uint32_t set_mask = (1U << min64(input->all.set_rows, m - row)) - 1;
        if (~input->declined_mask >> row & set_mask)
            multiply_set(input, &input->all, band, row);
    }
    for (int64_t row = 0; input->declined_mask >> row; row++) {
        if (input->declined_mask >> row & 1) {
            memset(band->sums + row * BAND_ROWS, 0, BAND_ROWS * sizeof *band->sums);
            multiply_set(input, &input->declined, band, row);
        }
    }
    for (int64_t row = 0; input->form.sums_shift && row < m; row += DOT_ROWS) {
        aim_at_sums(band, row, min64(DOT_ROWS, m - row));
        input->kernels->product.subtract_zeros(
            &band->dot, (const float *)(input->scratch + input->sums_at) + row * input->row_sums);
    }
}

static void multiply_codes_band(const dots_job *job, const cpu_product *product,
                                const cpu_sums *sums, int thread) {
    const dots_input *input = &job->input;
    const cpu_weight4 *weight = product->weights.data;
    const int64_t k = product->k;
    const weight4_grid grid = weight4_grid_of(weight, k);
    const cpu_region region = {.first = product->weights.first + sums->column * k,
                               .stride = k,
                               .rows = sums->columns,
                               .columns = k};
    const int64_t next = region.first + region.rows * k;
    const int64_t first_block = weight4_block_of(weight, region.first).number;
    const int64_t next_block = weight4_block_of(weight, next).number;
    char *own = input->scratch + input->bytes + thread * job->thread_bytes;
    float *scales = (float *)own;
    float *zeros = weight->zero_points ? (float *)(own + job->zeros_at) : NULL;
    const bool stay_nested = product->m <= input->all.kernel->max_nested_rows && !weight->scales &&
                             !weight->traits && weight->block_shift == USUAL_SCALE_SHIFT &&
                             sums->columns == MAX_LANES && k % input->all.kernel->step == 0;
    const bool stay_stored = input->matrix && grid.is_stored && grid.shift <= USUAL_SCALE_SHIFT &&
                             (weight->scales || weight->scale_codebook);
    if (!stay_nested && !stay_stored)
        cpu_decode_scales(job->kernels, scales, zeros, weight, &grid, &region);
    if (!stay_stored)
        weight4_prefetch_blocks(weight, next_block, next_block - first_block);
    const bool is_last = sums->column + 2 * sums->columns > product->n;
    weight_band band;
    band.weight = weight;
    band.codes = weight->codes + weight4_bytes(weight, region.first);
    band.upcoming = weight->codes + weight4_bytes(weight, is_last ? region.first : next);
    band.scales = scales;
    band.sums = sums->values;
    band.first_block = first_block;
    band.dot.values = weight->values;
    band.dot.code_stride = weight4_bytes(weight, k);
    band.dot.zeros = zeros;
    band.dot.scale_stride = grid.per_row;
    band.dot.scale_shift = grid.shift;
    band.dot.rows = sums->columns;
    band.dot.sums_stride = BAND_ROWS;
    band.dot.nested = stay_nested ? weight : NULL;
    band.dot.stored = stay_stored ? weight : NULL;
    multiply_sets(input, &band);
}

static void multiply_int8_band(const dots_job *job, const cpu_product *product,
                               const cpu_sums *sums) {
    const cpu_operand *x = &product->activations;
    const cpu_operand *w = &product->weights;
    for (int64_t i = 0; i < sums->columns; i++)
        job->kernels->product.dot_int8.multiply(
            (int32_t *)sums->values + i, sums->stride, (const int8_t *)x->data + x->first,
            x->stride, (int)sums->rows,
            (const int8_t *)w->data + w->first + (sums->column + i) * w->stride, product->k);
}

static void multiply_bands(const void *context, int64_t first, int64_t end, int thread) {
    const dots_job *job = context;
    const cpu_matrix_dot4_kernel *matrix = job->input.matrix;
    union {
        float real[MAX_LANES * BAND_ROWS];
        int32_t whole[MAX_LANES * BAND_ROWS];
    } values;
    if (matrix)
        matrix->begin((int)job->products.each->m);
    for (int64_t band = first; band < end; band++) {
        int64_t column;
        const cpu_product *product = cpu_find_block(job->products, BAND_ROWS, band, &column);
        const cpu_sums sums = {.values = &values,
                               .stride = BAND_ROWS,
                               .rows = product->m,
                               .column = column,
                               .columns = min64(BAND_ROWS, product->n - column)};
        memset(&values, 0, (size_t)product->m * BAND_ROWS * sizeof(float));
        if (job->input.all.kernel)
            multiply_codes_band(job, product, &sums, thread);
        else
            multiply_int8_band(job, product, &sums);
        cpu_add_low_rank(job->kernels, product, &sums);
        product->finish(product->context, &sums);
    }
    if (matrix)
        matrix->end();
}

static void run_dots(const cpu_run *run, cpu_products products, char *scratch) {
    dots_job job = plan_job(run, products);
    cpu_run team = *run;
    team.threads = threads_for(run, &job);
    if (job.input.all.kernel)
        cpu_dots_prepare(&team, &job.input, scratch);
    cpu_parallel(&team, cpu_column_blocks(products, BAND_ROWS),
                 ceil_div(MIN_TASK_WEIGHTS, BAND_ROWS * products.each->k), multiply_bands, &job);
}

cpu_product_plan cpu_dots_plan(const cpu_run *run, cpu_products products) {
    const cpu_product *product = products.each;
    cpu_product_plan plan = {.run = run_dots};
    if (product->weights.transposed || product->k == 0)
        return plan;
    if (product->weights.kind == OPERAND_INT8 && product->m <= DOT_ROWS)
        plan.kernel = run->kernels->product.dot_int8.name;
    const dots_job job = plan_job(run, products);
    if (job.input.all.kernel)
        plan = (cpu_product_plan){job.input.all.kernel->name,
                                  job.input.bytes + threads_for(run, &job) * job.thread_bytes,
                                  job.input.form, run_dots};
    return plan;
}
