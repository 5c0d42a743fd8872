/* The reordering of columns. */
#include "backends/cpu/ops/ops.h"

typedef struct {
    const kbit_gather_columns_args *args;
    const int64_t *offsets;
} gather_job;

CPU_INLINE void gather_row(char *restrict y, const char *restrict x, const int32_t *order,
                           int64_t columns, size_t size) {
    for (int64_t i = 0; i < columns; i++)
        memcpy(y + (size_t)i * size, x + (size_t)order[i] * size, size);
}

static void gather_rows(const void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const gather_job *job = context;
    const kbit_gather_columns_args *args = job->args;
    int64_t group = 0;
    for (int64_t row = job->offsets[0] + first; row < job->offsets[0] + end; row++) {
        while (row >= job->offsets[group + 1])
            group++;
        void *y = output_at(args->y, args->dtype, row * args->ld_y);
        const void *x = input_at(args->x, args->dtype, row * args->ld_x);
        const int32_t *order = args->order + group * args->columns;
        if (args->dtype == KBIT_F32)
            gather_row(y, x, order, args->columns, sizeof(float));
        else
            gather_row(y, x, order, args->columns, sizeof(uint16_t));
    }
}

kbit_status cpu_gather_columns(void *device, const kbit_gather_columns_args *args,
                               kbit_call *call) {
    const cpu_run run = cpu_run_begin(device, call);
    if (call->query)
        return KBIT_OK;
    const int64_t all_rows[] = {0, args->m};
    const gather_job job = {args, args->groups ? args->offsets : all_rows};
    cpu_parallel(&run, job.offsets[max64(args->groups, 1)] - job.offsets[0],
                 grain_for(args->columns), gather_rows, &job);
    return KBIT_OK;
}
