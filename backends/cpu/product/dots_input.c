/* Chooses the dot kernel, and puts the activations into the order in which it decodes the codes. */
#include "backends/cpu/product/dots.h"

enum { MAX_STEP = 8 * MAX_LANES };

static const cpu_dot4_kernel *kernel_for(const cpu_kernels *kernels, const cpu_product *product) {
    const cpu_product_kernels *table = &kernels->product;
    const cpu_weight4 *weight = product->weights.data;
    const kbit_dtype dtype = product->activations.dtype;
    if (weight->traits & TRAITS_OF_BYTE_CODES)
        return weight->traits & TRAIT_FP8_CODES ? &table->dot_fp8_codes : &table->dot_int8_codes;
    if (cpu_product_rounds(kernels, product))
        return &table->rounded.dots;
    if (dtype == KBIT_F32)
        return &table->dot4_f32;
    if (dtype == KBIT_BF16 && table->matrix_dot4_bf16.dots.name)
        return &table->matrix_dot4_bf16.dots;
    const cpu_dot4_kernel *kernel = dtype == KBIT_BF16 ? &table->dot4_bf16 : &table->dot4_f16;
    const bool declines = kernel->takes_codebook && product->m <= kernel->max_rows &&
                          !kernel->takes_codebook(weight->values);
    return declines ? &table->dot4_f32 : kernel;
}

static dots_rows lay_out(dots_input *input, const cpu_dot4_kernel *kernel, int64_t set_rows) {
    const int64_t row_bytes = ceil_div(input->product->k, kernel->step) * kernel->step_bytes;
    return (dots_rows){kernel, set_rows, row_bytes, !input->matrix && set_rows <= DOT_ROWS,
                       scratch_part(&input->bytes, input->product->m * row_bytes)};
}

dots_input cpu_dots_input_for(const cpu_kernels *kernels, const cpu_product *product) {
    const cpu_weight4 *weight = product->weights.data;
    const cpu_dot4_kernel *kernel = kernel_for(kernels, product);
    const weight4_grid grid = weight4_grid_of(weight, product->k);
    dots_input input = {.kernels = kernels, .product = product};
    if (product->m > kernel->max_rows || product->k % CODE_GROUP || product->k > MAX_USUAL_K ||
        grid.shift < kernel->finest_scale_shift)
        return input;
    if (kernel == &kernels->product.matrix_dot4_bf16.dots)
        input.matrix = &kernels->product.matrix_dot4_bf16;
    input.form.kernel = kernel;
    input.form.swaps_pairs = weight->traits & TRAIT_LOW_NIBBLE_FIRST;
    input.form.has_halves = grid.shift < GROUP_SHIFT;
    const bool is_one_set = input.matrix || (kernel->takes_all_rows && product->m > DOT_ROWS);
    input.all = lay_out(&input, kernel, is_one_set ? product->m : DOT_ROWS);
    if (kernel->takes_row)
        input.declined = lay_out(&input, &kernels->product.dot4_f32, 1);
    if (weight->traits & TRAIT_ZERO_POINTS && !input.matrix) {
        input.form.sums_shift = grid.shift;
        input.row_sums = grid.per_row;
        input.sums_at = scratch_part(&input.bytes, (product->m * grid.per_row + MAX_LANES) *
                                                       (int64_t)sizeof(float));
    }
    return input;
}

static const void *activations_at(const dots_input *input, int64_t row, int64_t column) {
    const cpu_operand *x = &input->product->activations;
    return input_at(x->data, x->dtype, x->first + row * x->stride + column);
}

static void reorder_pairs(float *values, int64_t count, const uint8_t *order) {
    for (int64_t at = 0; at < count; at += CODE_GROUP) {
        float pairs[CODE_GROUP / 2][2];
        memcpy(pairs, values + at, sizeof pairs);
        for (int64_t i = 0; i < CODE_GROUP / 2; i++)
            memcpy(values + at + 2 * i, pairs[order[i]], sizeof *pairs);
    }
}

static void arrange_step(const dots_input *input, const cpu_dot4_kernel *kernel, void *arranged,
                         int64_t row, int64_t step) {
    const int64_t at = step * kernel->step;
    const int64_t count = min64(kernel->step, input->product->k - at);
    float values[MAX_STEP];
    input->kernels->values.widen(values, activations_at(input, row, at),
                                 input->product->activations.dtype, count);
    memset(values + count, 0, (size_t)(kernel->step - count) * sizeof *values);
    /* The kernels take the high nibble first, so the other order swaps its factors instead. */
    for (int64_t i = 0; input->form.swaps_pairs && i < count; i += 2) {
        const float even = values[i];
        values[i] = values[i + 1];
        values[i + 1] = even;
    }
    if (input->form.has_halves && kernel->order_for_halves)
        reorder_pairs(values, count, kernel->order_for_halves);
    kernel->arrange(arranged, values);
}

static void arrange_row(const dots_input *input, const dots_rows *rows, int64_t row, int64_t first,
                        int64_t end) {
    const int64_t set = row - row % rows->set_rows;
    const int64_t set_rows = min64(rows->set_rows, input->product->m - set);
    char *arranged = input->scratch + rows->at + set * rows->row_bytes;
    for (int64_t step = first; step < end; step++)
        arrange_step(input, rows->kernel,
                     arranged + (step * set_rows + row - set) * rows->kernel->step_bytes, row,
                     step);
}

/* A kernel that declines rows has the step of dot4_f32. */
static void arrange_for_vectors(const void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const dots_input *input = context;
    for (int64_t row = 0; row < input->product->m; row++) {
        arrange_row(input, &input->all, row, first, end);
        if (input->declined_mask >> row & 1)
            arrange_row(input, &input->declined, row, first, end);
    }
}

static void arrange_for_matrix(const void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const dots_input *input = context;
    const int64_t rows = input->product->m;
    const int64_t words = input->all.kernel->step_bytes / (int64_t)sizeof(uint32_t);
    uint32_t *out = (uint32_t *)(input->scratch + input->all.at);
    _Alignas(CACHE_LINE) uint32_t arranged[MAX_LANES][MAX_STEP];
    for (int64_t step = first; step < end; step++) {
        for (int64_t row = 0; row < rows; row++)
            arrange_step(input, input->all.kernel, arranged[row], row, step);
        input->kernels->values.transpose(out + step * words * rows, rows, arranged, MAX_STEP, rows,
                                         words);
    }
}

static float sum_half_group(const float *x) {
    float quarters[4];
    for (int i = 0; i < 4; i++)
        quarters[i] = (x[i] + x[i + 4]) + (x[i + 8] + x[i + 12]);
    return (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
}

static void sum_activations(const dots_input *input) {
    const cpu_product *product = input->product;
    float *sums = (float *)(input->scratch + input->sums_at);
    memset(sums, 0, (size_t)(product->m * input->row_sums + MAX_LANES) * sizeof *sums);
    for (int64_t row = 0; row < product->m; row++, sums += input->row_sums) {
        for (int64_t at = 0; at < product->k; at += SPAN_VALUES) {
            const int64_t count = min64(SPAN_VALUES, product->k - at);
            float buffer[SPAN_VALUES];
            const float *x = as_f32(input->kernels, buffer, activations_at(input, row, 0),
                                    product->activations.dtype, at, count);
            for (int64_t i = 0; i < count; i += HALF_GROUP)
                sums[(at + i) >> input->form.sums_shift] += sum_half_group(x + i);
        }
    }
}

void cpu_dots_prepare(const cpu_run *run, dots_input *input, char *scratch) {
    const cpu_product *product = input->product;
    const cpu_dot4_kernel *kernel = input->all.kernel;
    input->scratch = scratch;
    for (int64_t row = 0; kernel->takes_row && row < product->m; row++)
        if (!kernel->takes_row(activations_at(input, row, 0), product->activations.dtype,
                               product->k))
            input->declined_mask |= 1U << row;
    if (input->form.sums_shift)
        sum_activations(input);
    cpu_parallel(run, ceil_div(product->k, kernel->step), grain_for(product->m * kernel->step),
                 input->matrix ? arrange_for_matrix : arrange_for_vectors, input);
}
