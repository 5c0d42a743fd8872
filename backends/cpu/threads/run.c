#include "backends/cpu/threads/run.h"

#include <inttypes.h>
#include <omp.h>
#include <stdlib.h>

enum { MAX_SPARE_BYTES = 64 << 20, SAMPLE_PARTS = 64 };

struct cpu_scratch {
    int64_t bytes;
    char memory[]; /* with CACHE_LINE bytes more, for alignment */
};

int cpu_default_threads(const cpu_device *device) {
    if (device->host->num_threads > 0)
        return (int)min64(device->host->num_threads, CPU_MAX_THREADS);
    return (int)min64(min64(omp_get_max_threads(), device->usable_cpus), CPU_MAX_THREADS);
}

cpu_run cpu_run_begin(void *device, kbit_call *call) {
    cpu_run run = {.device = device, .call = call};
    run.kernels = &run.device->tiers[max64(0, min64(call->tier, run.device->tier_count - 1))];
    run.threads = call->num_threads > 0 ? (int)min64(call->num_threads, CPU_MAX_THREADS)
                                        : cpu_default_threads(device);
    call->kernel = run.kernels->tier;
    call->workspace_wanted = 0;
    return run;
}

kbit_status cpu_run_reserve(cpu_run *run, int64_t bytes) {
    run->call->workspace_wanted = (size_t)bytes;
    if (run->call->query)
        return KBIT_OK;
    if (run->call->workspace && run->call->workspace_bytes >= (size_t)bytes) {
        run->scratch = run->call->workspace;
        return KBIT_OK;
    }
    cpu_scratch *scratch = atomic_exchange(&run->device->spare_scratch, NULL);
    if (!scratch || scratch->bytes < bytes) {
        free(scratch);
        scratch = malloc(sizeof *scratch + (size_t)bytes + CACHE_LINE);
        if (!scratch)
            return run->device->host->fail(
                KBIT_ERROR_MEMORY,
                "cannot allocate %" PRId64
                " bytes of scratch memory; free some or lend a workspace",
                bytes);
        scratch->bytes = bytes;
    }
    run->owned = scratch;
    run->scratch = scratch->memory + (0 - (uintptr_t)scratch->memory) % CACHE_LINE;
    return KBIT_OK;
}

void cpu_run_end(cpu_run *run) {
    if (run->owned && run->owned->bytes <= MAX_SPARE_BYTES)
        run->owned = atomic_exchange(&run->device->spare_scratch, run->owned);
    free(run->owned);
    run->owned = NULL;
}

typedef struct {
    _Alignas(CACHE_LINE) _Atomic int64_t next;
    int64_t count, grain, threads;
    cpu_tasks tasks;
    const void *job;
} task_queue;

/* Long runs at first keep each thread's reads sequential; short ones at the end keep all busy. */
static void drain(task_queue *queue, int thread) {
    int64_t first = atomic_load(&queue->next);
    while (first < queue->count) {
        const int64_t left = queue->count - first;
        const int64_t share = queue->threads > 1 ? left / (2 * queue->threads) : left;
        const int64_t end = first + min64(max64(share, queue->grain), left);
        if (atomic_compare_exchange_weak(&queue->next, &first, end)) {
            queue->tasks(queue->job, first, end, thread);
            first = end;
        }
    }
}

/* Does the first few tasks, to see how long the rest would take. */
static bool is_shorter_than(task_queue *queue, double seconds) {
    const int64_t sample = max64(queue->grain, queue->count / SAMPLE_PARTS);
    const double start = omp_get_wtime();
    queue->tasks(queue->job, 0, sample, 0);
    atomic_store(&queue->next, sample);
    return (omp_get_wtime() - start) * (double)(queue->count - sample) < seconds * (double)sample;
}

static void drain_as_team(task_queue *queue, cpu_crowding *crowding) {
    const double start = omp_get_wtime();
    double work = 0.0;
#pragma omp parallel num_threads((int)queue->threads) reduction(+ : work)
    {
        const fenv_t environment = enter_default_arithmetic();
        const double arrival = omp_get_wtime();
        drain(queue, omp_get_thread_num());
        work += omp_get_wtime() - arrival;
        fesetenv(&environment);
    }
    crowding_note_team(crowding, start, omp_get_wtime(), work);
}

void cpu_parallel(const cpu_run *run, int64_t count, int64_t grain, cpu_tasks tasks,
                  const void *job) {
    /* One thread or all: libgomp ends and restarts threads whenever the team's size changes. */
    task_queue queue = {0, count, grain, count > grain ? run->threads : 1, tasks, job};
    if (queue.threads > 1) {
        const double patience = crowding_patience(&run->device->crowding, omp_get_wtime());
        if (patience > 0.0 && is_shorter_than(&queue, patience))
            queue.threads = 1;
    }
    if (queue.threads == 1)
        drain(&queue, 0);
    else
        drain_as_team(&queue, &run->device->crowding);
}
