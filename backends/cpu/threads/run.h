/* What one call of an op has: kernels, threads and scratch memory. */
#ifndef KBIT_CPU_RUN_H
#define KBIT_CPU_RUN_H

#include <fenv.h>
#include <stdatomic.h>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/threads/crowding.h"

enum {
    CPU_NAME_BYTES = 128,
    CPU_MAX_THREADS = 256,
    TASK_VALUES = 16384, /* of an elementwise op: enough to pay for waking a thread */
    SPAN_VALUES = 1024,  /* widened at a time, on the stack */
};

typedef struct cpu_scratch cpu_scratch;

typedef struct {
    const kbit_host *host;
    char name[CPU_NAME_BYTES];
    int usable_cpus;
    int64_t private_cache_bytes;
    int tier_count;
    cpu_kernels tiers[CPU_MAX_TIERS];
    code_table nested_table;
    /* Kept between calls, since fresh pages would cost more than a small product does. */
    _Atomic(cpu_scratch *) spare_scratch;
    cpu_crowding crowding;
} cpu_device;

typedef struct {
    cpu_device *device;
    kbit_call *call;
    const cpu_kernels *kernels;
    int threads;
    char *scratch;
    cpu_scratch *owned;
} cpu_run;

/* A caller may round otherwise or flush subnormals, and may share its threads with us. Returns
 * what to restore. */
static inline fenv_t enter_default_arithmetic(void) {
    fenv_t environment;
    fegetenv(&environment);
    fesetenv(FE_DFL_ENV);
    return environment;
}

int cpu_default_threads(const cpu_device *device);

/* Also sets the call's results to those of an op that needs no scratch. */
cpu_run cpu_run_begin(void *device, kbit_call *call);

/* Reports that the op wants `bytes`, and unless the call is a query, points run->scratch at them.
 * Call it once, before writing anything, and cpu_run_end afterwards. */
kbit_status cpu_run_reserve(cpu_run *run, int64_t bytes);
void cpu_run_end(cpu_run *run);

/* Adds a part to a scratch layout of `*total` bytes, and returns its offset. */
CPU_INLINE int64_t scratch_part(int64_t *total, int64_t bytes) {
    const int64_t offset = *total;
    *total += round_up(bytes, CACHE_LINE);
    return offset;
}

/* Does tasks [first, end). `thread` is below run->threads, and no two calls share it at a time. */
typedef void (*cpu_tasks)(const void *job, int64_t first, int64_t end, int thread);

/* Shares out `count` tasks, of which `grain` are the least that is worth a thread. No result may
 * depend on how they are shared out. */
void cpu_parallel(const cpu_run *run, int64_t count, int64_t grain, cpu_tasks tasks,
                  const void *job);

/* The grain of tasks that each handle `values` values. */
CPU_INLINE int64_t grain_for(int64_t values) {
    return ceil_div(TASK_VALUES, max64(values, 1));
}

/* f32 values in place, or else up to SPAN_VALUES others widened into `buffer`. */
CPU_INLINE const float *as_f32(const cpu_kernels *kernels, float *buffer, const void *values,
                               kbit_dtype dtype, int64_t first, int64_t count) {
    if (dtype == KBIT_F32)
        return (const float *)values + first;
    kernels->values.widen(buffer, input_at(values, dtype, first), dtype, count);
    return buffer;
}

#endif
