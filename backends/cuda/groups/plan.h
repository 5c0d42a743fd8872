/* What the planners can know about the row tiles of a product, without seeing its offsets. A count
 * of 0 groups means no offsets. */
#ifndef KBIT_CUDA_GROUPS_PLAN_H
#define KBIT_CUDA_GROUPS_PLAN_H

#include "backends/cuda/groups/params.h"
#include "backends/gpu/gpu.h"

/* With the rows spread at random over the groups. */
static inline int64_t groups_likely_row_tiles(int64_t m, int64_t groups, int height) {
    if (!groups)
        return gpu_divide_up(m, height);
    const double used = (double)gpu_min(groups, m);
    const double rows = (double)m / used;
    const double few = ceil(fmax(rows - sqrt(rows), 1) / height);
    const double many = ceil((rows + 2 * sqrt(rows)) / height);
    return (int64_t)(used * (few + many) / 2);
}

/* In one launch. */
static inline int64_t groups_most_row_tiles(int64_t m, int64_t groups, int height) {
    return groups ? gpu_min(m, gpu_min(groups, RANGE_MOST_GROUPS) + m / height)
                  : gpu_divide_up(m, height);
}

static inline group_range groups_range(const int64_t *offsets, int64_t m, int64_t groups,
                                       int64_t first) {
    return (group_range){.offsets = offsets,
                         .m = (int32_t)m,
                         .first = (int32_t)first,
                         .count = (int32_t)gpu_min(groups - first, RANGE_MOST_GROUPS)};
}

#endif
