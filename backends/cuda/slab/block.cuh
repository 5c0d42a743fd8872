/* What the warps of a block of the slab kernel share. */
#ifndef KBIT_CUDA_SLAB_BLOCK_CUH
#define KBIT_CUDA_SLAB_BLOCK_CUH

#include "backends/cuda/groups/directory.cuh"
#include "backends/cuda/isa/hopper.cuh"
#include "backends/cuda/slab/scales.cuh"

constexpr int MULTIPLIERS = SLAB_WARPS * WARP;
constexpr int COPIER = SLAB_WARPS;
constexpr int DECODER_WARPS = SLAB_THREADS / WARP - SLAB_WARPS - 1;
constexpr int UNIT_BYTES = SLAB_UNIT * SLAB_BOX_BYTES;
constexpr int WARP_K = SLAB_STAGE_K / SLAB_WARPS;
enum { AT_START = 1, AT_WINDOW, AMONG_MULTIPLIERS };

struct slab_controls {
    scale_window windows[2];
    uint64_t full[SLAB_MOST_SLOTS], empty[SLAB_MOST_SLOTS];
    uint64_t received;
};
static_assert(sizeof(slab_controls) == SLAB_CONTROL_BYTES);
static_assert(sizeof(pair_table) == SLAB_TABLE_BYTES);

struct slab_directory {
    group_directory<SLAB_BATCH> groups;
    alignas(16) tile_rows own;
};
static_assert(sizeof(slab_directory) == SLAB_DIRECTORY_BYTES);

/* A block's part of the product, and its shared memory. */
struct slab {
    int first_row, rows; /* of the weights, over all groups */
    int first_column;
    int first_x_row = 0, x_rows;
    int x_box_rows; /* in a slot */
    int rank, first_stage, stages;
    pair_table &table;
    slab_controls &controls;

    KB_MEMBER slab(const slab_params &p, uint8_t *shared, uint32_t block)
        : x_rows((int)p.product.m), x_box_rows(x_rows), table(*(pair_table *)shared),
          controls(*(slab_controls *)(shared + p.controls_at)) {
        const int split_shift = __popc(p.splits - 1);
        const uint32_t index = block >> split_shift;
        first_row = first_column = index * p.least_rows + min(index, p.longer_slabs);
        rows = p.least_rows + (index < p.longer_slabs);
        rank = block & (p.splits - 1);
        first_stage = p.stages * rank >> split_shift;
        stages = (p.stages * (rank + 1) >> split_shift) - first_stage;
    }

    KB_MEMBER void enter_group(const slab_params &p, tile_rows tile) {
        x_box_rows = min((int)p.product.m, SLAB_BATCH);
        first_row += tile.group * (int)p.product.width;
        first_x_row = tile.first;
        x_rows = tile.count;
    }

    KB_MEMBER uint32_t slot_address(const slab_params &p, int slot) const {
        return shared_address(&table + 1) + slot * p.slot_bytes;
    }
};

struct slot_cursor {
    uint32_t slot, parity;

    KB_MEMBER void advance(const slab_params &p) {
        if (++slot == p.slots) {
            slot = 0;
            parity ^= 1;
        }
    }
};

KB_FN void window_barrier() {
    named_barrier<MULTIPLIERS + DECODER_WARPS * WARP>(AT_WINDOW);
}

#endif
