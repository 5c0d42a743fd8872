/* What the slab kernels and their planner share. */
#ifndef KBIT_CUDA_SLAB_PARAMS_H
#define KBIT_CUDA_SLAB_PARAMS_H

#include <cuda.h>

#include "backends/cuda/groups/params.h"
#include "backends/cuda/weights/traits.h"

enum {
    SLAB_THREADS = 384,
    SLAB_WARPS = 8,       /* that multiply */
    SLAB_DECODERS = 3,    /* warps that decode scales */
    SLAB_UNIT = 16,       /* weight rows of one mma */
    SLAB_BATCH = 8,       /* rows of x of one mma */
    SLAB_BOX_BYTES = 128, /* of a row, in any box: a stage of the weights, or a step of x */
    SLAB_STEP_K = 64,
    SLAB_MOST_SLOTS = 16,
    SLAB_MOST_SPLITS = 8,
    SLAB_MOST_PARTS = 4,
    SLAB_SUM_BYTES = 512, /* of one mma's results */
    /* The parts of shared memory: the table, the ring, the scales, the controls, and the inbox of a
     * split. */
    SLAB_WINDOWS_BYTES = 8448,
    SLAB_CONTROL_BYTES = 272,
    SLAB_DIRECTORY_BYTES = 2 * RANGE_MOST_GROUPS + 16, /* in place of the inbox, with groups */
};

/* Such a kernel takes one product, and keeps its scales in windows. The others stage them. */
#define SLAB_HAS_WINDOWS(traits) (!((traits) & ~TRAIT_NESTED_OFFSETS))
/* The staged scales of one span of each quarter of a stage: an entry for each two units and each
 * lane. */
#define SLAB_ENTRY_BYTES(traits) ((traits)&TRAIT_ZERO_POINTS ? 16 : 8)
#define SLAB_SPAN_BYTES(traits, units) (((units) + 1) / 2 * 32 * SLAB_ENTRY_BYTES(traits))
/* Integer and 8-bit codes are decoded by arithmetic. */
#define SLAB_TABLE_BYTES(traits)                                                                   \
    ((traits) & (TRAITS_OF_BYTE_CODES | TRAIT_ZERO_POINTS) ? 0 : 33 << 10)
#define SLAB_STAGE_SHIFT(traits) ((traits)&TRAITS_OF_BYTE_CODES ? 7 : 8)

/* One of the weights that share x. */
typedef struct {
    CUtensorMap w;
    weight_params weight;
    scale_layout scales;
    const void *bias;
    void *y;
    int64_t ld_y;
    uint32_t width;
    uint32_t first_slab; /* among those of all parts; UINT32_MAX past the last part */
    /* Slab i starts at row i * least_rows + min(i, longer_slabs), within its group. */
    uint32_t least_rows, longer_slabs;
    uint32_t copy_bytes;
} slab_part;

typedef struct {
    CUtensorMap x;
    uint32_t m, k;
    uint32_t slabs;  /* of all parts; with groups, of each row tile */
    uint32_t splits; /* blocks of a cluster, each with a part of K */
    uint32_t stages; /* along all of K */
    uint32_t slots;  /* stages that the ring holds */
    uint32_t slot_bytes;
    uint32_t decoders; /* at work; more than the slots could get a whole lap ahead */
    uint32_t scales_at, buffer_bytes;
    uint32_t controls_at;
    uint32_t constant_weights;
    group_range range;
    slab_part parts[SLAB_MOST_PARTS];
} slab_params;

typedef struct {
    const void *function; /* NULL ends the list */
    const char *name, *split_name;
    int dtype;
    uint32_t traits;
    int batches, units;
    int is_grouped; /* it takes offsets, and no other product */
} slab_kernel;

#ifdef __cplusplus
extern "C" {
#endif
/* Those of one dtype and the same traits are in the order of rising batches. */
extern const slab_kernel slab_kernels[];
#ifdef __cplusplus
}
#endif

#endif
