/* Which tiles a block takes. */
#ifndef KBIT_CUDA_TILE_SCHEDULE_CUH
#define KBIT_CUDA_TILE_SCHEDULE_CUH

#include "backends/cuda/groups/directory.cuh"

#include "backends/cuda/tile/params.h"

struct tile {
    int group, row, rows, column;
};

/* The tiles and the part of K that this block takes. */
template <int HEIGHT> struct schedule {
    static constexpr int BAND = 4; /* row tiles that run together, to share weights in the cache */

    const tile_params &p;
    const group_directory<HEIGHT> &groups;
    int row_tiles;
    int first_stage, end_stage;

    KB_MEMBER schedule(const tile_params &params, const group_directory<HEIGHT> &directory)
        : p(params), groups(directory), row_tiles(directory.row_tiles(params.range)) {
        const int part = blockIdx.x % p.splits;
        first_stage = p.stages * part / p.splits;
        end_stage = p.stages * (part + 1) / p.splits;
    }

    /* Of a low-rank term, which goes with the first part of K. */
    KB_MEMBER int term_stages() const {
        return first_stage == 0 ? p.term_stages : 0;
    }

    KB_MEMBER tile at(int index) const {
        const int band = index / (BAND * p.column_tiles);
        const int within = index - band * BAND * p.column_tiles;
        const int band_tiles = min(BAND, row_tiles - band * BAND);
        const tile_rows rows = groups.find(p.range, band * BAND + within % band_tiles, p.tile_rows);
        return {rows.group, rows.first, rows.count,
                (p.first_column_tile + within / band_tiles) * TILE_WIDTH};
    }

    template <class Visit> KB_MEMBER void for_each_tile(Visit visit) const {
        for (int index = blockIdx.x / p.splits; index < row_tiles * p.column_tiles;
             index += gridDim.x / p.splits)
            visit(at(index));
    }
};

#endif
