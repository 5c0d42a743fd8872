/* Picks the height of a product's tiles, and how the blocks share them. */
#ifndef KBIT_CUDA_TILE_CHOICE_H
#define KBIT_CUDA_TILE_CHOICE_H

#include "backends/cuda/device.h"
#include "backends/cuda/stream_k/plan.h"

typedef struct {
    tile_op op;
    const matmul_params *product; /* NULL for int8 */
    scale_layout scales;
    int64_t m, width, k;
    int64_t groups; /* 0 without offsets */
    int64_t most_relay_bytes;
} tile_problem;

typedef struct {
    const tile_kernel *kernel; /* NULL: none can take the product */
    stream_k_cut cut;          /* its splits are the blocks of a cluster */
    int64_t column_tiles;
    double cycles;
} tile_launch;

/* Where the last wave of tiles would leave much of the GPU idle, the last columns get a launch of
 * their own, with smaller tiles. Otherwise `rest` has no kernel. */
typedef struct {
    tile_launch main, rest;
    float *relay; /* the planner finds the workspace */
} tile_choice;

/* The lists of a tier, and then NULL. A product takes the first that has a kernel for it. */
const tile_kernel *const *tile_lists_of(int tier);
tile_choice tile_choose(const cuda_device *device, const tile_problem *problem, int tier);

#endif
