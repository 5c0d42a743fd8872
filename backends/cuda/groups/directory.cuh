/* The row tiles of a grouped product, numbered without gaps. The host cannot see the offsets, so
 * every block counts them. */
#ifndef KBIT_CUDA_GROUPS_DIRECTORY_CUH
#define KBIT_CUDA_GROUPS_DIRECTORY_CUH

#include "backends/cuda/isa/ptx.cuh"

#include "backends/cuda/groups/params.h"

struct tile_rows {
    int group, first, count;
};

template <int HEIGHT> struct group_directory {
    uint16_t ends[RANGE_MOST_GROUPS]; /* row tiles up to each group's end */

    /* Bad offsets cannot be refused here, so they are kept inside the buffers. */
    static KB_MEMBER int start_of(const group_range &range, int index) {
        return (int)clamp_i64(range.offsets[range.first + index], 0, range.m);
    }

    /* By one warp, once the offsets may be read. The caller adds the barrier. */
    KB_MEMBER void count(const group_range &range) {
        const int share = range.offsets ? (range.count + WARP - 1) / WARP : 0;
        const int first = lane_id() * share;
        const int end = min(first + share, range.count);
        int tiles = 0;
        KB_UNROLL_4
        for (int i = first; i < end; i++) {
            const int rows = max(start_of(range, i + 1) - start_of(range, i), 0);
            tiles += (rows + HEIGHT - 1) / HEIGHT;
            ends[i] = tiles;
        }
        int through = tiles;
        for (int distance = 1; distance < WARP; distance *= 2) {
            const int other = __shfl_up_sync(0xffffffffU, through, distance);
            through += lane_id() >= distance ? other : 0;
        }
        for (int i = first; i < end; i++)
            ends[i] += through - tiles;
    }

    KB_MEMBER int row_tiles(const group_range &range) const {
        return range.offsets ? ends[range.count - 1] : (range.m + HEIGHT - 1) / HEIGHT;
    }

    /* A tile takes `most_rows`, which with several tiles in a group must be HEIGHT. */
    KB_MEMBER tile_rows find(const group_range &range, int row_tile, int most_rows) const {
        int index = 0, first = 0, end = range.m;
        if (range.offsets) {
            for (int last = range.count - 1; index < last;) {
                const int middle = (index + last) / 2;
                if (ends[middle] > row_tile)
                    last = middle;
                else
                    index = middle + 1;
            }
            row_tile -= index ? ends[index - 1] : 0;
            first = start_of(range, index);
            end = start_of(range, index + 1);
        }
        first += row_tile * most_rows;
        return {range.first + index, first, min(end - first, most_rows)};
    }
};

#endif
