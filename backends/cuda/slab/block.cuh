/* What the warps of a block of the slab kernel share. */
#ifndef KBIT_CUDA_SLAB_BLOCK_CUH
#define KBIT_CUDA_SLAB_BLOCK_CUH

#include "backends/cuda/groups/directory.cuh"
#include "backends/cuda/isa/hopper.cuh"
#include "backends/cuda/weights/scale_runs.cuh"

#include "backends/cuda/slab/params.h"

constexpr int MULTIPLIERS = SLAB_WARPS * WARP;
constexpr int COPIER = SLAB_WARPS;
constexpr int QUADS = WARP / 4;
constexpr int UNIT_BYTES = SLAB_UNIT * SLAB_BOX_BYTES;
static_assert(SLAB_THREADS == MULTIPLIERS + (1 + SLAB_DECODERS) * WARP);
enum { AT_START = 1, AMONG_MULTIPLIERS, AT_SCALES /* and one more for each further decoder */ };

template <int DTYPE_, uint32_t TRAITS_, int BATCHES_, int UNITS_> struct slab_shape {
    static constexpr int DTYPE = DTYPE_, BATCHES = BATCHES_, UNITS = UNITS_;
    static constexpr uint32_t TRAITS = TRAITS_;
    static constexpr bool HAS_BYTES = TRAITS & TRAITS_OF_BYTE_CODES;
    static constexpr bool HAS_ZEROS = TRAITS & TRAIT_ZERO_POINTS;
    static constexpr bool MANY_SUMS =
        BATCHES * UNITS > 14; /* they take registers from the decoders */
    static constexpr int STAGE_SHIFT = SLAB_STAGE_SHIFT(TRAITS), STAGE_K = 1 << STAGE_SHIFT;
    static constexpr int WARP_K = STAGE_K / SLAB_WARPS;
    static constexpr int TABLE_BYTES = SLAB_TABLE_BYTES(TRAITS);
    using table = std::conditional_t<TABLE_BYTES != 0, pair_table, no_table>;
    static constexpr int ENTRY_BYTES = SLAB_ENTRY_BYTES(TRAITS);
    static constexpr int SPAN_BYTES = SLAB_SPAN_BYTES(TRAITS, UNITS);
};

struct slab_controls {
    uint64_t full[SLAB_MOST_SLOTS], empty[SLAB_MOST_SLOTS];
    alignas(16) uint64_t received;
};
static_assert(sizeof(slab_controls) == SLAB_CONTROL_BYTES);
static_assert(sizeof(pair_table) == SLAB_TABLE_BYTES(0));

struct slab_directory {
    group_directory<SLAB_BATCH> groups;
    alignas(16) tile_rows own;
};
static_assert(sizeof(slab_directory) == SLAB_DIRECTORY_BYTES);

KB_FN const slab_part &part_of(const slab_params &p, uint32_t block) {
    const uint32_t index = block >> __popc(p.splits - 1);
    int part = 0;
    KB_UNROLL
    for (int i = 1; i < SLAB_MOST_PARTS; i++)
        part += index >= p.parts[i].first_slab;
    return p.parts[part];
}

/* A block's share of the product, and its shared memory. */
struct slab {
    const slab_params &p;
    const slab_part &part;
    int first_row, rows; /* of the weights, over all groups */
    int first_column;
    int first_x_row = 0, x_rows;
    int x_box_rows; /* in a slot */
    int rank, first_stage, stages;
    uint8_t *shared;
    slab_controls &controls;

    KB_MEMBER slab(const slab_params &params, const slab_part &own, uint8_t *memory, uint32_t block)
        : p(params), part(own), x_rows(p.m), x_box_rows(x_rows), shared(memory),
          controls(*(slab_controls *)(shared + p.controls_at)) {
        const int split_shift = __popc(p.splits - 1);
        const uint32_t index = (block >> split_shift) - part.first_slab;
        first_row = first_column = index * part.least_rows + min(index, part.longer_slabs);
        rows = part.least_rows + (index < part.longer_slabs);
        rank = block & (p.splits - 1);
        first_stage = p.stages * rank >> split_shift;
        stages = (p.stages * (rank + 1) >> split_shift) - first_stage;
    }

    KB_MEMBER void enter_group(tile_rows tile) {
        x_box_rows = min(p.m, SLAB_BATCH);
        first_row += tile.group * part.width;
        first_x_row = tile.first;
        x_rows = tile.count;
    }

    template <class Shape> KB_MEMBER auto &table() const {
        return *(typename Shape::table *)shared;
    }

    template <class Shape> KB_MEMBER uint32_t slot_address(int slot) const {
        return shared_address(shared) + Shape::TABLE_BYTES + slot * p.slot_bytes;
    }

    KB_MEMBER uint32_t buffer_address(int buffer) const {
        return shared_address(shared) + p.scales_at + buffer * p.buffer_bytes;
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

#endif
