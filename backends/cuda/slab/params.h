/* What the slab kernels and their planner share. */
#ifndef KBIT_CUDA_SLAB_PARAMS_H
#define KBIT_CUDA_SLAB_PARAMS_H

#include <cuda.h>

#include "backends/cuda/groups/params.h"
#include "backends/gpu/params.h"

enum {
    SLAB_THREADS = 384,
    SLAB_WARPS = 8,       /* that multiply */
    SLAB_UNIT = 16,       /* weight rows of one mma */
    SLAB_BATCH = 8,       /* rows of x of one mma */
    SLAB_BOX_BYTES = 128, /* of a row, in any box */
    SLAB_STAGE_K = 256,
    SLAB_STEP_K = 64, /* values that share a scale, and that fill a row of x's box */
    SLAB_MOST_SLOTS = 16,
    SLAB_MOST_SPLITS = 8,
    SLAB_SUM_BYTES = 512, /* of one mma's results */
    /* The parts of shared memory: the table, the ring, the controls, and the inbox of a split. */
    SLAB_TABLE_BYTES = 33 << 10,
    SLAB_CONTROL_BYTES = 8720,
    SLAB_DIRECTORY_BYTES = 2 * RANGE_MOST_GROUPS + 16, /* in place of the inbox, with groups */
    SLAB_TRAITS = 0, /* its decoders have no registers for more, and the GEMV takes the rest */
    SLAB_GROUPED_TRAITS = TRAIT_NESTED_OFFSETS,
};

typedef struct {
    CUtensorMap w, x;
    matmul_params product;
    /* Slab i starts at row i * least_rows + min(i, longer_slabs). */
    uint32_t least_rows, longer_slabs;
    uint32_t splits; /* blocks of a cluster, each with a part of K */
    uint32_t stages; /* along all of K */
    uint32_t slots;  /* stages that the ring holds */
    uint32_t slot_bytes, copy_bytes;
    uint32_t controls_at;
    uint32_t constant_weights;
    /* With groups, each row tile has this many slabs, and the rows above count within its group. */
    uint32_t slabs;
    group_range range;
} slab_params;

typedef struct {
    const void *function; /* NULL ends the list */
    const char *name, *split_name;
    int dtype;
    int batches, units;
    int is_grouped; /* it takes offsets, and no other product */
} slab_kernel;

#ifdef __cplusplus
extern "C" {
#endif
/* Each dtype's kernels, by rising batches and then units. */
extern const slab_kernel slab_kernels[];
#ifdef __cplusplus
}
#endif

#endif
