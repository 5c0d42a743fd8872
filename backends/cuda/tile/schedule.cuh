/* Which tiles a block takes. With groups, every block first counts each
 * group's row tiles from the offsets. */
#ifndef KBIT_CUDA_TILE_SCHEDULE_CUH
#define KBIT_CUDA_TILE_SCHEDULE_CUH

#include "backends/cuda/isa/ptx.cuh"

#include "backends/cuda/tile/params.h"

struct tile {
    int group, row, rows, column;
};

/* The tiles and the part of K that this block takes. */
template <int HEIGHT> struct schedule {
    static constexpr int BAND = 4; /* row tiles that run together, to share weights in the cache */

    const tile_params &p;
    const uint16_t *group_ends;
    int row_tiles;
    int first_stage, end_stage;

    KB_MEMBER schedule(const tile_params &params, const uint16_t *ends)
        : p(params), group_ends(ends) {
        row_tiles = p.offsets ? ends[p.groups - 1] : (p.m + HEIGHT - 1) / HEIGHT;
        const int part = blockIdx.x % p.splits;
        first_stage = p.stages * part / p.splits;
        end_stage = p.stages * (part + 1) / p.splits;
    }

    static KB_MEMBER int group_start(const tile_params &p, int group) {
        return (int)clamp_i64(p.offsets[group], 0, p.m);
    }

    /* By one warp. */
    static KB_MEMBER void count_row_tiles(const tile_params &p, uint16_t *ends) {
        const int share = (p.groups + WARP - 1) / WARP;
        const int first = lane_id() * share;
        const int end = min(first + share, p.groups);
        int count = 0;
        KB_UNROLL_4
        for (int group = first; group < end; group++) {
            const int rows = max(group_start(p, group + 1) - group_start(p, group), 0);
            count += (rows + HEIGHT - 1) / HEIGHT;
            ends[group] = count;
        }
        int through = count;
        for (int distance = 1; distance < WARP; distance *= 2) {
            const int other = __shfl_up_sync(0xffffffffU, through, distance);
            through += lane_id() >= distance ? other : 0;
        }
        for (int group = first; group < end; group++)
            ends[group] += through - count;
    }

    KB_MEMBER tile at(int index) const {
        const int band = index / (BAND * p.column_tiles);
        const int within = index - band * BAND * p.column_tiles;
        const int band_tiles = min(BAND, row_tiles - band * BAND);
        int row_tile = band * BAND + within % band_tiles;
        tile t = {0, 0, 0, (p.first_column_tile + within / band_tiles) * TILE_WIDTH};
        int end = p.m;
        if (p.offsets) {
            for (int last = p.groups - 1; t.group < last;) {
                const int middle = (t.group + last) / 2;
                if (group_ends[middle] > row_tile)
                    last = middle;
                else
                    t.group = middle + 1;
            }
            row_tile -= t.group ? group_ends[t.group - 1] : 0;
            t.row = group_start(p, t.group);
            end = group_start(p, t.group + 1);
        }
        t.row += row_tile * p.tile_rows;
        t.rows = min(end - t.row, p.tile_rows);
        return t;
    }

    template <class Visit> KB_MEMBER void for_each_tile(Visit visit) const {
        for (int index = blockIdx.x / p.splits; index < row_tiles * p.column_tiles;
             index += gridDim.x / p.splits)
            visit(at(index));
    }
};

#endif
