/* The ways to cut a launch's tiles among its blocks. */
#ifndef KBIT_CUDA_STREAM_K_PLAN_H
#define KBIT_CUDA_STREAM_K_PLAN_H

#include "backends/cuda/stream_k/params.h"
#include "backends/gpu/gpu.h"

typedef struct {
    int64_t blocks; /* 0: there is no such cut */
    int64_t whole_tiles, shared_stages;
    /* The blocks that have equal parts of each tile, and add their sums in the kernel's own way. */
    int64_t splits;
    int64_t relay_sums; /* of a tile, if they go through the relay instead */
} stream_k_cut;

static inline stream_k_cut stream_k_whole(int64_t tiles, int64_t blocks) {
    return (stream_k_cut){.blocks = gpu_min(tiles, blocks), .whole_tiles = tiles, .splits = 1};
}

/* No share may be empty, and the kernels find theirs in 32 bits. */
static inline stream_k_cut stream_k_checked(stream_k_cut cut) {
    const bool fits =
        cut.blocks <= cut.shared_stages && cut.shared_stages <= UINT32_MAX / cut.blocks;
    return fits ? cut : (stream_k_cut){0};
}

static inline stream_k_cut stream_k_split(int64_t tiles, int64_t stages, int64_t splits) {
    return stream_k_checked((stream_k_cut){
        .blocks = tiles * splits, .shared_stages = tiles * stages, .splits = splits});
}

/* The last whole wave is shared too, so that its tiles are in two shares at most. */
static inline stream_k_cut stream_k_relayed(int64_t tiles, int64_t stages, int64_t blocks,
                                            int64_t tile_sums) {
    if (blocks > tiles * STREAM_K_MOST_SPLITS || tiles % blocks == 0)
        return (stream_k_cut){0};
    const int64_t whole_tiles = gpu_max(tiles / blocks - 1, 0) * blocks;
    return stream_k_checked((stream_k_cut){.blocks = blocks,
                                           .whole_tiles = whole_tiles,
                                           .shared_stages = (tiles - whole_tiles) * stages,
                                           .splits = 1,
                                           .relay_sums = tile_sums});
}

static inline int64_t stream_k_relay_bytes(const stream_k_cut *cut) {
    const int64_t marks = cut->relay_sums ? STREAM_K_MOST_WARPS * sizeof(uint64_t) : 0;
    return cut->blocks * (cut->relay_sums * (int64_t)sizeof(float) + marks);
}

static inline const char *stream_k_name(const stream_k_cut *cut, const kernel_names *names) {
    return cut->relay_sums ? names->relayed : cut->splits > 1 ? names->split : names->whole;
}

static inline stream_k_params stream_k_params_of(const stream_k_cut *cut, float *relay) {
    stream_k_params params = {.whole_tiles = (uint32_t)cut->whole_tiles,
                              .shared_stages = (uint32_t)cut->shared_stages};
    if (cut->relay_sums) {
        params.sums = relay;
        params.marks = (uint64_t *)(relay + cut->blocks * cut->relay_sums);
    }
    return params;
}

#endif
