/* The groups that one launch of a persistent kernel takes. directory.cuh finds their tiles. */
#ifndef KBIT_CUDA_GROUPS_PARAMS_H
#define KBIT_CUDA_GROUPS_PARAMS_H

#include <stdint.h>

/* A directory lies in shared memory, so a product with more groups takes several launches. */
enum { RANGE_MOST_GROUPS = 512, RANGE_MOST_ROW_TILES = UINT16_MAX };

typedef struct {
    const int64_t *offsets; /* of all the groups; NULL: one group of all the rows */
    int32_t m;
    int32_t first, count;
} group_range;

#endif
