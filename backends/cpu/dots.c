/* Products of a few rows, whose cost is reading the weights.
 *
 * A thread takes a band of consecutive rows of weights, which is one run of memory, and prefetches
 * the next band as it goes. 4-bit codes are decoded in registers in whatever order is cheapest;
 * the activations are put into that order once. */
#include "backends/cpu/product.h"

enum {
    BAND_ROWS = 16,
    MAX_STEP = 8 * MAX_LANES,
    MAX_DEPTH = 1 << 16,
    SLICE_BYTES = 16 << 10, /* of activations, to stay in the first-level cache */

    MIN_TASK_WEIGHTS = 1 << 16,
};

typedef struct {
    const cpu_kernels *kernels;
    const cpu_dot4_kernel *kernel;
    const cpu_product *product;
    int scale_shift; /* whole rows and whole blocks both hold a multiple of 2^this values */
    int64_t row_bytes, shared_bytes, thread_bytes;
    char *scratch;
} dots_job;

static dots_job plan_codes4(const cpu_run *run, const cpu_product *product) {
    const cpu_weight4 *weight = product->weights.data;
    const bool is_bf16 = product->activations.dtype == KBIT_BF16;
    const cpu_dot4_kernel *kernel = is_bf16 ? &run->kernels->dot4_bf16 : &run->kernels->dot4_f32;
    dots_job job = {.kernels = run->kernels, .product = product};
    if (product->m > kernel->max_rows || product->depth % CODE_GROUP || product->depth > MAX_DEPTH)
        return job;
    job.kernel = kernel;
    job.scale_shift =
        (int)min64(weight->block_shift, __builtin_ctzll((unsigned long long)product->depth));
    job.row_bytes = round_up(product->depth, kernel->step) * dtype_bytes(kernel->dtype);
    job.shared_bytes = product->m * job.row_bytes;
    const int64_t scales = BAND_ROWS * (product->depth >> job.scale_shift) + MAX_LANES;
    scratch_part(&job.thread_bytes, scales * (int64_t)sizeof(float));
    return job;
}

cpu_product_plan cpu_dots_plan(const cpu_run *run, const cpu_product *product) {
    cpu_product_plan plan = {NULL, 0};
    if (product->weights.transposed || product->depth == 0)
        return plan;
    if (product->weights.kind == OPERAND_CODES4) {
        const dots_job job = plan_codes4(run, product);
        plan.kernel = job.kernel ? job.kernel->name : NULL;
        plan.scratch_bytes = job.shared_bytes + run->threads * job.thread_bytes;
    } else if (product->weights.kind == OPERAND_INT8) {
        if (product->m <= DOT_ROWS)
            plan.kernel = run->kernels->dot_int8.name;
    }
    return plan;
}

/* Rows go in sets of DOT_ROWS, each laid out as cpu_dot4.x. */
static void arrange_activations(const dots_job *job) {
    const cpu_product *product = job->product;
    const cpu_operand *x = &product->activations;
    const int64_t step = job->kernel->step;
    for (int64_t row = 0; row < product->m; row++) {
        const int64_t set = row - row % DOT_ROWS;
        const int64_t set_rows = min64(DOT_ROWS, product->m - set);
        for (int64_t at = 0; at < product->depth; at += step) {
            float values[MAX_STEP];
            const int64_t count = min64(step, product->depth - at);
            job->kernels->widen(values,
                                input_at(x->data, x->dtype, x->first + row * x->stride + at),
                                x->dtype, count);
            memset(values + count, 0, (size_t)(step - count) * sizeof *values);
            job->kernel->arrange(output_at(job->scratch + set * job->row_bytes, job->kernel->dtype,
                                           at * set_rows + (row - set) * step),
                                 values);
        }
    }
}

/* The scales of `count` runs of 2^scale_shift values, from value `first`. */
static void decode_scales(const dots_job *job, float *scales, int64_t first, int64_t count) {
    const cpu_weight4 *weight = job->product->weights.data;
    const int64_t block = first >> weight->block_shift;
    if (job->scale_shift != weight->block_shift) {
        for (int64_t i = 0; i < count; i++)
            scales[i] =
                weight4_scale(weight, (first + (i << job->scale_shift)) >> weight->block_shift);
    } else if (weight->absmax) {
        memcpy(scales, weight->absmax + block, (size_t)count * sizeof *scales);
    } else {
        for (int64_t at = block, run = 0; at < block + count; at += run) {
            run = min64(KBIT_NESTED_BLOCK - at % KBIT_NESTED_BLOCK, block + count - at);
            job->kernels->decode8(scales + (at - block), KBIT_F32, weight->scale_codes + at, run,
                                  weight->nested_values,
                                  weight->nested_absmax[at / KBIT_NESTED_BLOCK]);
        }
        job->kernels->add_constant(scales, weight->nested_offset, count);
    }
    memset(scales + count, 0, MAX_LANES * sizeof *scales);
}

static void prefetch_scales(const cpu_weight4 *weight, int64_t first, int64_t values) {
    const int64_t per_line = weight->absmax ? CACHE_LINE / (int64_t)sizeof(float) : CACHE_LINE;
    for (int64_t at = 0; at < values; at += per_line << weight->block_shift)
        weight4_prefetch_scale(weight, first + at);
}

static void multiply_codes4_band(const dots_job *job, const cpu_sums *sums, float *scales) {
    const cpu_product *product = job->product;
    const cpu_dot4_kernel *kernel = job->kernel;
    const cpu_weight4 *weight = product->weights.data;
    const int64_t depth = product->depth;
    const int64_t first = product->weights.first + sums->column * depth;
    const int64_t band_values = sums->columns * depth;
    decode_scales(job, scales, first, band_values >> job->scale_shift);
    prefetch_scales(weight, first + band_values, band_values);
    const bool is_last = sums->column + 2 * sums->columns > product->n;
    const uint8_t *upcoming = weight->codes + (first + (is_last ? 0 : band_values)) / 2;
    cpu_dot4 dot = {.values = weight->values,
                    .code_stride = depth / 2,
                    .scale_stride = depth >> job->scale_shift,
                    .scale_shift = job->scale_shift,
                    .rows = sums->columns,
                    .sums_stride = sums->stride};
    for (int64_t set = 0; set < product->m; set += DOT_ROWS) {
        dot.x_rows = (int)min64(DOT_ROWS, product->m - set);
        dot.sums = (float *)sums->values + set * sums->stride;
        /* A power of two, so that a slice starts a block or lies within one. */
        const int64_t slice =
            SLICE_BYTES / dtype_bytes(kernel->dtype) / (dot.x_rows > 2 ? DOT_ROWS : dot.x_rows);
        for (int64_t at = 0; at < depth; at += slice) {
            dot.codes = weight->codes + (first + at) / 2;
            dot.scales = scales + (at >> job->scale_shift);
            dot.depth = min64(slice, depth - at);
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
        job->kernels->dot_int8.multiply(
            (int32_t *)sums->values + i, sums->stride, (const int8_t *)x->data + x->first,
            x->stride, (int)sums->rows,
            (const int8_t *)w->data + w->first + (sums->column + i) * w->stride,
            job->product->depth);
}

static void multiply_bands(const void *context, int64_t first, int64_t end, int thread) {
    const dots_job *job = context;
    const cpu_product *product = job->product;
    union {
        float real[MAX_LANES * BAND_ROWS];
        int32_t whole[MAX_LANES * BAND_ROWS];
    } values;
    for (int64_t band = first; band < end; band++) {
        const cpu_sums sums = {.values = &values,
                               .stride = BAND_ROWS,
                               .rows = product->m,
                               .column = band * BAND_ROWS,
                               .columns = min64(BAND_ROWS, product->n - band * BAND_ROWS)};
        memset(&values, 0, (size_t)product->m * BAND_ROWS * sizeof(float));
        if (job->kernel)
            multiply_codes4_band(
                job, &sums,
                (float *)(job->scratch + job->shared_bytes + thread * job->thread_bytes));
        else
            multiply_int8_band(job, &sums);
        product->finish(product->context, &sums);
    }
}

void cpu_dots_run(const cpu_run *run, const cpu_product *product, char *scratch) {
    dots_job job = {.kernels = run->kernels, .product = product};
    if (product->weights.kind == OPERAND_CODES4)
        job = plan_codes4(run, product);
    job.scratch = scratch;
    if (job.kernel)
        arrange_activations(&job);
    cpu_parallel(run, ceil_div(product->n, BAND_ROWS),
                 ceil_div(MIN_TASK_WEIGHTS, BAND_ROWS * product->depth), multiply_bands, &job);
}
