/* How the blocks of a launch share its tiles. parts.cuh describes it. */
#ifndef KBIT_CUDA_STREAM_K_PARAMS_H
#define KBIT_CUDA_STREAM_K_PARAMS_H

#include <stdint.h>

enum {
    STREAM_K_MOST_SPLITS = 8, /* of a tile's K, were the shares to start with the tiles */
    STREAM_K_MOST_WARPS = 16, /* of a block, that hold sums */
};

typedef struct {
    uint32_t whole_tiles;   /* those that come first, if there are so many */
    uint32_t shared_stages; /* of all the others */
    /* For each block, a tile of sums and a mark for each warp. NULL if the sums go another way. */
    float *sums;
    uint64_t *marks;
} stream_k_params;

/* A kernel's names: for whole tiles, for tiles that are split evenly, and with a relay of sums. */
typedef struct {
    const char *whole, *split, *relayed;
} kernel_names;

#define KERNEL_NAMES(name)                                                                         \
    { name, name "_split", name "_stream_k" }

#endif
