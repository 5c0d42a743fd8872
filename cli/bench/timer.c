/* The data, the copy rate and the timing of kbit bench. */
#include <pthread.h>
#include <stdlib.h>

#include "cli/bench/bench.h"

enum {
    MIN_POOL_BYTES = 128 << 20,
    MIN_GPU_POOL_BYTES = 512 << 20, /* so that a launch is short beside the copy */
    CACHES_PER_POOL = 3,
    PATTERN_BYTES = 1 << 20,
    ALIGNMENT = 256,
    MIN_SAMPLES = 3,
    MAX_SAMPLES = 15,
    MAX_COPY_THREADS = 256,
};

#define SERIES_SECONDS 0.02
#define TOTAL_SECONDS 0.06

static kbit_status fill_pool(bench *b, pool_id pool, uint8_t *pattern) {
    const element_type type = pool == POOL_BYTES    ? ELEMENT_U8
                              : pool == POOL_SCALES ? ELEMENT_F32
                                                    : (element_type)b->dtype;
    random_stream random = {pool};
    for (size_t at = 0; at < PATTERN_BYTES; at += element_size(type))
        element_store(type, pattern + at,
                      pool == POOL_BYTES    ? random_between(&random, 0, UINT8_MAX + 1)
                      : pool == POOL_SCALES ? random_between(&random, 0.01, 0.02)
                                            : random_normal(&random));
    void *memory = NULL;
    TRY(kbit_alloc(b->device, KBIT_MEMORY_DEVICE, b->pool_bytes, &memory));
    b->pools[pool] = memory;
    TRY(kbit_upload(b->device, memory, pattern, PATTERN_BYTES, b->exec.stream));
    for (size_t done = PATTERN_BYTES; done < b->pool_bytes; done *= 2)
        TRY(kbit_copy(b->device, b->pools[pool] + done, memory,
                      done < b->pool_bytes - done ? done : b->pool_bytes - done, b->exec.stream));
    return KBIT_OK;
}

typedef struct {
    const bench *b;
    size_t first, bytes;
    pthread_t thread;
    bool threaded;
    kbit_status status;
} copy_share;

static void *copy_one_share(void *argument) {
    copy_share *share = argument;
    const bench *b = share->b;
    share->status = kbit_copy(b->device, b->pools[POOL_OUTPUT] + share->first,
                              b->pools[POOL_VALUES] + share->first, share->bytes, b->exec.stream);
    return NULL;
}

/* One CPU thread cannot use all the bandwidth, so as many copy as an op would use. */
static kbit_status copy_pool(const bench *b) {
    copy_share shares[MAX_COPY_THREADS];
    const bool is_cpu = b->info.kind == KBIT_DEVICE_CPU && b->info.compute_units > 0;
    const size_t count = is_cpu ? (size_t)smaller(b->info.compute_units, MAX_COPY_THREADS) : 1;
    kbit_status status = KBIT_OK;
    for (size_t i = 0; i < count; i++) {
        const size_t bytes = b->pool_bytes / count;
        shares[i] = (copy_share){.b = b, .first = i * bytes, .bytes = bytes};
        shares[i].threaded =
            i + 1 < count && !pthread_create(&shares[i].thread, NULL, copy_one_share, &shares[i]);
        if (!shares[i].threaded)
            copy_one_share(&shares[i]);
    }
    for (size_t i = 0; i < count; i++) {
        if (shares[i].threaded)
            pthread_join(shares[i].thread, NULL);
        status = status ? status : shares[i].status;
    }
    return status;
}

static kbit_status seconds_since_start(const bench *b, double *seconds) {
    TRY(kbit_event_record(b->end, b->exec.stream));
    return kbit_event_elapsed(b->start, b->end, seconds);
}

/* It is a limit, so the best run counts. */
static kbit_status measure_copy_rate(bench *b) {
    for (int i = 0; i < MAX_SAMPLES; i++) {
        double seconds = 0.0;
        TRY(kbit_event_record(b->start, b->exec.stream));
        TRY(copy_pool(b));
        TRY(seconds_since_start(b, &seconds));
        if (2.0 * (double)b->pool_bytes / seconds > b->copy_rate)
            b->copy_rate = 2.0 * (double)b->pool_bytes / seconds;
    }
    return KBIT_OK;
}

static size_t pool_size(const kbit_device_info *info) {
    enum { MEMORY_SHARE = 4 * POOL_COUNT };
    uint64_t bytes = info->kind == KBIT_DEVICE_CPU ? MIN_POOL_BYTES : MIN_GPU_POOL_BYTES;
    if (bytes < CACHES_PER_POOL * info->cache_bytes)
        bytes = CACHES_PER_POOL * info->cache_bytes;
    if (bytes > info->memory_total / MEMORY_SHARE)
        bytes = info->memory_total / MEMORY_SHARE;
    return bytes < MIN_POOL_BYTES ? MIN_POOL_BYTES : bytes / PATTERN_BYTES * PATTERN_BYTES;
}

kbit_status bench_open(bench *b, kbit_device *device, kbit_dtype dtype) {
    *b = (bench){.device = device,
                 .dtype = dtype,
                 .info = {.struct_size = sizeof b->info},
                 .exec = {.struct_size = sizeof b->exec, .flags = KBIT_EXEC_CONSTANT_WEIGHTS}};
    TRY(kbit_device_get_info(device, &b->info));
    TRY(kbit_stream_create(device, &b->exec.stream));
    TRY(kbit_event_create(device, &b->start));
    TRY(kbit_event_create(device, &b->end));
    b->pool_bytes = pool_size(&b->info);
    uint8_t *pattern = malloc(PATTERN_BYTES);
    kbit_status status = pattern ? KBIT_OK : kbit_set_error(KBIT_ERROR_MEMORY, "out of memory");
    for (pool_id pool = 0; pattern && pool < POOL_COUNT && !status; pool++)
        status = fill_pool(b, pool, pattern);
    free(pattern);
    return status ? status : measure_copy_rate(b);
}

void bench_close(bench *b) {
    kbit_stream_synchronize(b->device, b->exec.stream);
    for (pool_id pool = 0; pool < POOL_COUNT; pool++)
        kbit_free(b->device, b->pools[pool]);
    kbit_free(b->device, b->exec.workspace);
    kbit_event_destroy(b->start);
    kbit_event_destroy(b->end);
    kbit_stream_destroy(b->device, b->exec.stream);
}

void *bench_take(bench *b, pool_id pool, size_t bytes) {
    if (b->taken[pool] + bytes > b->pool_bytes)
        b->taken[pool] = 0;
    uint8_t *memory = b->pools[pool] + b->taken[pool];
    b->taken[pool] += (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    return memory;
}

kbit_status bench_lend(bench *b, const kbit_plan *plan) {
    if (plan->workspace_bytes <= b->exec.workspace_bytes)
        return KBIT_OK;
    TRY(kbit_free(b->device, b->exec.workspace));
    b->exec.workspace = NULL;
    b->exec.workspace_bytes = 0;
    TRY(kbit_alloc(b->device, KBIT_MEMORY_DEVICE, plan->workspace_bytes, &b->exec.workspace));
    b->exec.workspace_bytes = plan->workspace_bytes;
    return KBIT_OK;
}

kbit_status bench_call(bench *b, kbit_op op, const void *args, kbit_plan *plan) {
    if (!plan)
        return kbit_run(b->device, op, args, &b->exec);
    *plan = (kbit_plan){.struct_size = sizeof *plan};
    TRY(kbit_query(b->device, op, args, &b->exec, plan));
    TRY(bench_lend(b, plan));
    return kbit_query(b->device, op, args, &b->exec, plan);
}

typedef struct {
    bench_step step;
    const void *work;
    int64_t calls;
    kbit_graph *graph;
} series;

static kbit_status enqueue_series(bench *b, const series *s) {
    if (s->graph)
        return kbit_graph_launch(s->graph, b->exec.stream);
    for (int64_t i = 0; i < s->calls; i++)
        TRY(s->step(b, s->work, i, NULL));
    return KBIT_OK;
}

static kbit_status capture_series(bench *b, series *s) {
    if (!b->exec.stream)
        return KBIT_OK;
    const kbit_status begun = kbit_graph_begin(b->device, b->exec.stream);
    if (begun)
        return begun == KBIT_ERROR_UNSUPPORTED ? KBIT_OK : begun;
    const kbit_status status = enqueue_series(b, s);
    const kbit_status ended = kbit_graph_end(b->device, b->exec.stream, &s->graph);
    b->used_graphs = true;
    return status ? status : ended;
}

/* The copy empties the cache, and on a GPU it also hides the time that the launch takes. */
static kbit_status time_series(bench *b, const series *s, double *seconds) {
    TRY(copy_pool(b));
    TRY(kbit_event_record(b->start, b->exec.stream));
    TRY(enqueue_series(b, s));
    return seconds_since_start(b, seconds);
}

static kbit_status median_time(bench *b, const series *s, double *seconds) {
    double samples[MAX_SAMPLES] = {0};
    double total = 0.0;
    int count = 0;
    for (; count < MIN_SAMPLES || (count < MAX_SAMPLES && total < TOTAL_SECONDS); count++) {
        double sample = 0.0;
        TRY(time_series(b, s, &sample));
        total += sample;
        int place = count;
        for (; place > 0 && samples[place - 1] > sample; place--)
            samples[place] = samples[place - 1];
        samples[place] = sample;
    }
    *seconds = samples[count / 2] / (double)s->calls;
    return KBIT_OK;
}

kbit_status bench_time(bench *b, bench_step step, const void *work, int64_t calls, bool may_shorten,
                       bench_result *result) {
    series s = {step, work, 1, NULL};
    kbit_plan plan;
    double once = 0.0;
    TRY(step(b, work, 0, &plan));
    result->kernel = plan.kernel;
    TRY(time_series(b, &s, &once));
    s.calls = calls;
    if (may_shorten && once * (double)calls > SERIES_SECONDS)
        s.calls = (int64_t)(SERIES_SECONDS / once) + 1;
    kbit_status status = plan.route == KBIT_ROUTE_STAGED ? KBIT_OK : capture_series(b, &s);
    if (!status)
        status = median_time(b, &s, &result->seconds);
    kbit_graph_destroy(s.graph);
    return status;
}
