/* Which tiles a block takes. */
#ifndef KBIT_CUDA_TILE_SCHEDULE_CUH
#define KBIT_CUDA_TILE_SCHEDULE_CUH

#include "backends/cuda/groups/directory.cuh"
#include "backends/cuda/stream_k/parts.cuh"

#include "backends/cuda/tile/params.h"

struct tile : tile_part {
    int group, row, rows, column;

    /* Of a low-rank term, which goes with the first part of K. */
    KB_MEMBER int term_stages(const tile_params &p) const {
        return first_stage == 0 ? p.term_stages : 0;
    }
};

template <int HEIGHT> struct schedule {
    static constexpr int BAND = 4; /* row tiles that run together, to share weights in the cache */

    const tile_params &p;
    const group_directory<HEIGHT> &groups;
    int row_tiles;

    KB_MEMBER schedule(const tile_params &params, const group_directory<HEIGHT> &directory)
        : p(params), groups(directory), row_tiles(directory.row_tiles(params.range)) {}

    KB_MEMBER tile at(const tile_part &part) const {
        const int band = part.index / (BAND * p.column_tiles);
        const int within = part.index - band * BAND * p.column_tiles;
        const int band_tiles = min(BAND, row_tiles - band * BAND);
        const tile_rows rows = groups.find(p.range, band * BAND + within % band_tiles, p.tile_rows);
        return {part, rows.group, rows.first, rows.count,
                (p.first_column_tile + within / band_tiles) * TILE_WIDTH};
    }

    template <class Visit> KB_MEMBER void for_each_tile(Visit visit) const {
        part_cursor cursor(p.cut);
        tile_part part;
        while (cursor.next(p.cut, row_tiles * p.column_tiles, p.stages, part))
            visit(at(part));
    }
};

#endif
