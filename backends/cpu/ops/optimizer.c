/* The optimizer step. The whole list is cut into equal chunks, so small tensors share the threads
 * as well as large ones. A block of state is decoded, stepped and coded again inside the
 * first-level cache. With max_unorm, a first pass that writes nothing measures each chunk. */
#include "backends/cpu/ops/ops.h"

enum { CHUNK_VALUES = TASK_VALUES, STATE_PARTS = 3, PREFETCH_VALUES = 4 * KBIT_STATE_BLOCK };

typedef struct {
    double p, u;
} squares;

typedef struct {
    const cpu_kernels *kernels;
    const kbit_optimizer_step_args *args;
    step_constants constants;
    int64_t step;
    bool measuring;
    int64_t *first_chunk; /* of each tensor, and then the total */
    squares *norms;       /* of each chunk, with max_unorm */
    float *clips;         /* of each tensor, with max_unorm */
} step_job;

/* m, v or s of one tensor. */
typedef struct {
    void *values; /* NULL if the rule has no such state */
    float *absmax;
    const code_table *table; /* NULL for 32-bit state */
    code_limits limits;
} state_part;

typedef struct {
    const kbit_optimizer_tensor *tensor;
    state_part parts[STATE_PARTS];
    float rate;
    uint32_t rounding_key;
} tensor_view;

static state_part part_of(void *values, float *absmax, const kbit_codebook *codebook,
                          bool quantized, bool is_square) {
    if (!quantized)
        return (state_part){.values = values};
    const code_table *table = codebook->state;
    state_part part = {values, absmax, table, no_code_limits()};
    if (is_square)
        part.limits.first_positive = table->search.first_positive;
    else
        part.limits.last_negative = table->search.last_negative;
    return part;
}

static tensor_view view_tensor(const step_job *job, int64_t position) {
    const kbit_optimizer_step_args *args = job->args;
    const kbit_optimizer_tensor *tensor = step_tensor(args, position);
    const bool quantized = args->state_bits == 8;
    const bool clipped = job->clips && !job->measuring;
    tensor_view view = {.tensor = tensor,
                        .rate = job->constants.lr * (clipped ? job->clips[position] : 1.0F),
                        .rounding_key = rounding_key(args->seed, job->step, position)};
    const int rule = job->constants.rule;
    state_part *m = &view.parts[0];
    *m = part_of(tensor->state1, tensor->absmax1, args->codebook1, quantized, rule_squares_m(rule));
    if (rule_has_v(rule))
        view.parts[1] = part_of(tensor->state2, tensor->absmax2, args->codebook2, quantized, true);
    if (rule == RULE_ADEMAMIX)
        view.parts[2] =
            (state_part){(char *)m->values + tensor->count * (args->state_bits / 8),
                         quantized ? m->absmax + ceil_div(tensor->count, KBIT_STATE_BLOCK) : NULL,
                         m->table, m->limits};
    return view;
}

static void prefetch_block(const void *values, int64_t value_bytes, int64_t first) {
    for (int64_t at = 0; at < KBIT_STATE_BLOCK * value_bytes; at += CACHE_LINE)
        prefetch_at(values, (first + PREFETCH_VALUES) * value_bytes + at);
}

/* f32 values are stepped where they lie, unless they must not change. */
static float *open_floats(const step_job *job, float *buffer, void *values, kbit_dtype dtype,
                          int64_t first, int64_t count) {
    prefetch_block(values, dtype_bytes(dtype), first);
    if (dtype == KBIT_F32 && !job->measuring)
        return (float *)values + first;
    job->kernels->values.widen(buffer, input_at(values, dtype, first), dtype, count);
    return buffer;
}

static float *open_state(const step_job *job, float *buffer, const state_part *part, int64_t first,
                         int64_t count) {
    if (!part->values)
        return NULL;
    if (!part->table)
        return open_floats(job, buffer, part->values, KBIT_F32, first, count);
    prefetch_block(part->values, 1, first);
    job->kernels->codec.decode8(buffer, KBIT_F32, (const uint8_t *)part->values + first, count,
                                part->table->values, part->absmax[first / KBIT_STATE_BLOCK]);
    return buffer;
}

static void close_param(const step_job *job, const tensor_view *view, float *p, int64_t first,
                        int64_t count) {
    const kbit_dtype dtype = job->args->dtype;
    if (dtype == KBIT_F32)
        return;
    if (job->args->flags & KBIT_STEP_STOCHASTIC_ROUNDING)
        job->kernels->optimizer.round_randomly(p, count, dtype, view->rounding_key, first);
    job->kernels->values.narrow(output_at(view->tensor->param, dtype, first), dtype, p, count);
}

static void step_block(const step_job *job, const tensor_view *view, int64_t first, squares *norm) {
    const cpu_kernels *kernels = job->kernels;
    const kbit_optimizer_tensor *tensor = view->tensor;
    const kbit_dtype dtype = job->args->dtype;
    const int64_t count = min64(KBIT_STATE_BLOCK, tensor->count - first);
    _Alignas(CACHE_LINE) float p[KBIT_STATE_BLOCK], grad[KBIT_STATE_BLOCK], u[KBIT_STATE_BLOCK],
        state[STATE_PARTS][KBIT_STATE_BLOCK];
    cpu_step_span span = {
        .count = count, .u = u, .rate = view->rate, .quantized = job->args->state_bits == 8};
    span.p = open_floats(job, p, tensor->param, dtype, first, count);
    span.m = open_state(job, state[0], &view->parts[0], first, count);
    prefetch_block(tensor->grad, dtype_bytes(dtype), first);
    span.grad = as_f32(kernels, grad, tensor->grad, dtype, first, count);
    span.v = open_state(job, state[1], &view->parts[1], first, count);
    span.s = open_state(job, state[2], &view->parts[2], first, count);
    if (job->measuring) {
        norm->p += kernels->optimizer.sum_squares(p, count);
        kernels->optimizer.step(&job->constants, &span);
        norm->u += kernels->optimizer.sum_squares(u, count);
        return;
    }
    kernels->optimizer.step(&job->constants, &span);
    close_param(job, view, p, first, count);
    const float decays[STATE_PARTS] = {job->constants.m_decay, 0.0F, job->constants.s_decay};
    for (int i = 0; i < STATE_PARTS; i++) {
        const state_part *part = &view->parts[i];
        if (!part->table)
            continue;
        float *absmax = part->absmax + first / KBIT_STATE_BLOCK;
        code_limits limits = part->limits;
        limits.idle = idle_block_for(decays[i], part->table->values[0], *absmax);
        *absmax = kernels->codec.quantize8((uint8_t *)part->values + first, state[i], KBIT_F32,
                                           count, part->table, limits);
    }
}

static cpu_state8 state8_at(const state_part *part, int64_t first) {
    return (cpu_state8){(uint8_t *)part->values + first, part->absmax + first / KBIT_STATE_BLOCK,
                        part->table};
}

/* False if the block is left to step_block. */
static bool step_adam8_block(const step_job *job, const tensor_view *view, int64_t first) {
    const kbit_optimizer_tensor *tensor = view->tensor;
    if (!job->kernels->optimizer.adam8 || job->constants.rule != RULE_ADAM ||
        job->constants.skip_zeros || job->args->state_bits != 8 || job->measuring ||
        tensor->count - first < KBIT_STATE_BLOCK)
        return false;
    const kbit_dtype dtype = job->args->dtype;
    _Alignas(CACHE_LINE) float p[KBIT_STATE_BLOCK], grad[KBIT_STATE_BLOCK];
    if (dtype != KBIT_F32)
        prefetch_block(tensor->grad, dtype_bytes(dtype), first);
    const cpu_adam8_block block = {
        .m = state8_at(&view->parts[0], first),
        .v = state8_at(&view->parts[1], first),
        .p = dtype == KBIT_F32 ? (float *)tensor->param + first
                               : open_floats(job, p, tensor->param, dtype, first, KBIT_STATE_BLOCK),
        .grad = as_f32(job->kernels, grad, tensor->grad, dtype, first, KBIT_STATE_BLOCK),
        .rate = view->rate};
    if (!job->kernels->optimizer.adam8(&job->constants, &block))
        return false;
    close_param(job, view, p, first, KBIT_STATE_BLOCK);
    return true;
}

static int64_t tensor_of_chunk(const step_job *job, int64_t chunk) {
    int64_t low = 0;
    for (int64_t high = job->args->tensor_count; high - low > 1;) {
        const int64_t middle = low + (high - low) / 2;
        if (job->first_chunk[middle] <= chunk)
            low = middle;
        else
            high = middle;
    }
    return low;
}

static void step_chunks(const void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const step_job *job = context;
    for (int64_t chunk = first; chunk < end; chunk++) {
        const int64_t position = tensor_of_chunk(job, chunk);
        const tensor_view view = view_tensor(job, position);
        const int64_t start = (chunk - job->first_chunk[position]) * CHUNK_VALUES;
        const int64_t stop = min64(start + CHUNK_VALUES, view.tensor->count);
        squares norm = {0.0, 0.0};
        for (int64_t at = start; at < stop; at += KBIT_STATE_BLOCK)
            if (!step_adam8_block(job, &view, at))
                step_block(job, &view, at, &norm);
        if (job->measuring)
            job->norms[chunk] = norm;
    }
}

static void find_clips(const void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const step_job *job = context;
    for (int64_t i = first; i < end; i++) {
        squares total = {0.0, 0.0};
        for (int64_t chunk = job->first_chunk[i]; chunk < job->first_chunk[i + 1]; chunk++) {
            total.p += job->norms[chunk].p;
            total.u += job->norms[chunk].u;
        }
        job->clips[i] = step_clip(job->constants.max_unorm, (float)total.p, (float)total.u);
    }
}

kbit_status cpu_optimizer_step(void *device, const kbit_optimizer_step_args *args,
                               kbit_call *call) {
    cpu_run run = cpu_run_begin(device, call);
    step_job job = {.kernels = run.kernels, .args = args, .constants = step_constants_from(args)};
    const bool limited = job.constants.max_unorm > 0.0F;
    const int64_t tensors = args->tensor_count;
    int64_t chunks = 0;
    for (int64_t i = 0; i < tensors; i++)
        chunks += ceil_div(step_tensor(args, i)->count, CHUNK_VALUES);
    int64_t bytes = 0;
    const int64_t chunks_at = scratch_part(&bytes, (tensors + 1) * (int64_t)sizeof(int64_t));
    const int64_t norms_at = scratch_part(&bytes, limited ? chunks * (int64_t)sizeof(squares) : 0);
    const int64_t clips_at = scratch_part(&bytes, limited ? tensors * (int64_t)sizeof(float) : 0);
    const kbit_status status = cpu_run_reserve(&run, bytes);
    if (status != KBIT_OK || call->query)
        return status;

    job.step = args->device_step ? *args->device_step : args->step;
    step_set_time(&job.constants, args->beta1, args->beta2, job.step);
    if (args->device_lr)
        step_set_lr(&job.constants, *args->device_lr);
    job.first_chunk = (int64_t *)(run.scratch + chunks_at);
    job.first_chunk[0] = 0;
    for (int64_t i = 0; i < tensors; i++)
        job.first_chunk[i + 1] =
            job.first_chunk[i] + ceil_div(step_tensor(args, i)->count, CHUNK_VALUES);
    if (limited) {
        job.norms = (squares *)(run.scratch + norms_at);
        job.clips = (float *)(run.scratch + clips_at);
        job.measuring = true;
        cpu_parallel(&run, chunks, 1, step_chunks, &job);
        cpu_parallel(&run, tensors, TASK_VALUES, find_clips, &job);
        job.measuring = false;
    }
    cpu_parallel(&run, chunks, 1, step_chunks, &job);
    cpu_run_end(&run);
    return KBIT_OK;
}
