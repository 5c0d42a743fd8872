/* Products of a few rows with transposed weights, such as the backward product.
 *
 * The result is a sum of rows of the weights, so nothing needs transposing. A thread takes a strip
 * of columns, and goes down it a slab of rows at a time: it decodes part of the slab into its
 * first-level cache, and adds that to the sums. Each sum takes its terms in order, so the width of
 * the strips changes no bit of the result. */
#include "backends/cpu/product/panel.h"

enum {
    SLAB_ROWS = 16,
    MAX_SUMS = 1 << 16, /* of one strip, to stay in the second-level cache */
    MIN_TASK_WEIGHTS = 1 << 16,
};

typedef struct {
    const cpu_kernels *kernels;
    const cpu_product *product;
    int64_t width, sums_stride;
    int64_t x_at, sums_at, thread_bytes; /* a thread's scratch starts with its panel */
    int threads;
    char *scratch;
} strips_job;

typedef struct {
    int64_t column, columns;
    uint32_t *panel, *x;
    float *sums;
} result_strip;

static strips_job plan_job(const cpu_run *run, const cpu_product *product) {
    strips_job job = {.kernels = run->kernels, .product = product};
    const int64_t units = ceil_div(product->n, STRIP_UNIT);
    const int64_t most_sums =
        min64(MAX_SUMS, ALL_THREADS_SCRATCH / 2 / run->threads / (int64_t)sizeof(float));
    const int64_t most_units = max64(most_sums / (product->m * STRIP_UNIT), 1);
    job.width = ceil_div(units, round_up(ceil_div(units, most_units), run->threads)) * STRIP_UNIT;
    job.sums_stride = job.width + MAX_LANES; /* so that rows fall into different cache sets */
    const int64_t word_bytes = sizeof(uint32_t);
    scratch_part(&job.thread_bytes, word_bytes * SLAB_ROWS * PANEL_STRIDE);
    job.x_at = scratch_part(&job.thread_bytes, word_bytes * product->m * PANEL_STRIDE);
    job.sums_at = scratch_part(&job.thread_bytes, word_bytes * product->m * job.sums_stride);
    job.threads = (int)min64(run->threads, ALL_THREADS_SCRATCH / job.thread_bytes);
    return job;
}

/* `x` is that of the slab's first row. */
static void add_slab(const strips_job *job, const result_strip *strip, const cpu_operand *stored,
                     int64_t first, int64_t rows, const float *x) {
    cpu_panel_part part = {.row = first,
                           .rows = rows,
                           .padded_rows = rows,
                           .ahead = SLAB_ROWS * stored->stride,
                           .ahead_stride = stored->stride};
    for (int64_t at = 0; at < strip->columns; at += PANEL_WORDS) {
        part.k_first = strip->column + at;
        part.k = min64(PANEL_WORDS, strip->columns - at);
        part.padded_words = round_up(part.k, STRIP_UNIT);
        cpu_panel_fetch(job->kernels, strip->panel, WORD_F32, stored, &part);
        for (int64_t row = 0; row < job->product->m; row += DOT_ROWS)
            job->kernels->product.strip.multiply(&(cpu_strip){
                .weights = (const float *)strip->panel,
                .x = x + row * PANEL_STRIDE,
                .sums = strip->sums + row * job->sums_stride + at,
                .sums_stride = job->sums_stride,
                .terms = rows,
                .columns = part.padded_words,
                .x_rows = (int)min64(DOT_ROWS, job->product->m - row),
            });
    }
}

static void add_term(const strips_job *job, const result_strip *strip, product_term term) {
    cpu_operand stored = *term.weights;
    stored.transposed = false;
    cpu_panel_part x = {.rows = job->product->m};
    for (; x.k_first < term.k; x.k_first += PANEL_WORDS) {
        x.k = min64(PANEL_WORDS, term.k - x.k_first);
        cpu_panel_fetch(job->kernels, strip->x, WORD_F32, term.activations, &x);
        for (int64_t at = 0; at < x.k; at += SLAB_ROWS)
            add_slab(job, strip, &stored, x.k_first + at, min64(SLAB_ROWS, x.k - at),
                     (const float *)strip->x + at);
    }
}

static void finish_strip(const strips_job *job, const result_strip *strip) {
    const cpu_product *product = job->product;
    for (int64_t row = 0; row < product->m; row += MAX_LANES)
        for (int64_t at = 0; at < strip->columns; at += MAX_SUMS_COLUMNS)
            product->finish(product->context,
                            &(cpu_sums){.values = strip->sums + row * job->sums_stride + at,
                                        .stride = job->sums_stride,
                                        .row = row,
                                        .rows = min64(MAX_LANES, product->m - row),
                                        .column = strip->column + at,
                                        .columns = min64(MAX_SUMS_COLUMNS, strip->columns - at)});
}

static void multiply_strips(const void *context, int64_t first, int64_t end, int thread) {
    const strips_job *job = context;
    const cpu_product *product = job->product;
    char *own = job->scratch + thread * job->thread_bytes;
    result_strip strip = {.panel = (uint32_t *)own,
                          .x = (uint32_t *)(own + job->x_at),
                          .sums = (float *)(own + job->sums_at)};
    for (int64_t task = first; task < end; task++) {
        strip.column = task * job->width;
        strip.columns = min64(job->width, product->n - strip.column);
        memset(strip.sums, 0, (size_t)(product->m * job->sums_stride) * sizeof *strip.sums);
        add_term(job, &strip, main_term(product));
        add_term(job, &strip, low_rank_term(product));
        finish_strip(job, &strip);
    }
}

static void run_strips(const cpu_run *run, cpu_products products, char *scratch) {
    const cpu_product *product = products.each;
    strips_job job = plan_job(run, product);
    job.scratch = scratch;
    cpu_run team = *run;
    team.threads = job.threads;
    cpu_parallel(&team, ceil_div(product->n, job.width),
                 ceil_div(MIN_TASK_WEIGHTS, job.width * max64(product->k, 1)), multiply_strips,
                 &job);
}

cpu_product_plan cpu_strips_plan(const cpu_run *run, cpu_products products) {
    const cpu_product *product = products.each;
    const cpu_strip_kernel *kernel = &run->kernels->product.strip;
    const bool is_bf16 = product->activations.dtype == KBIT_BF16;
    if (!product->weights.transposed ||
        product->m > (is_bf16 ? kernel->max_bf16_rows : kernel->max_rows))
        return (cpu_product_plan){0};
    const strips_job job = plan_job(run, product);
    return (cpu_product_plan){
        kernel->name, job.threads * job.thread_bytes, {.kernel = kernel}, run_strips};
}
