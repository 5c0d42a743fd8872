/* Cutting the rows of a grouped product into tiles without knowing the offsets on the host.
 *
 * Group g's tiles take the slots from offsets[g] / height + g on. That rises with g and leaves each
 * group enough room, so a bisection finds a slot's group; some slots stay empty. Tiles of one row
 * need no such room, and each row is a slot. */
#ifndef KBIT_GPU_GROUPS_H
#define KBIT_GPU_GROUPS_H

#include "backends/gpu/kernels/access.h"

typedef struct {
    int64_t group, first;
    int count;
} row_tile;

/* Bad offsets cannot be refused here, so they are kept inside the buffers. */
KB_FN int64_t group_start(const matmul_params *p, int64_t group) {
    return clamp_i64(p->offsets[group], 0, p->m);
}

KB_FN row_tile find_row_tile(const matmul_params *p, int64_t slot, int height) {
    row_tile tile;
    tile.group = 0;
    if (!p->offsets) {
        tile.first = slot * height;
        tile.count = valid_part(p->m - tile.first, height);
        return tile;
    }
    const int64_t room = height > 1 ? 1 : 0;
    for (int64_t end = p->groups; end - tile.group > 1;) {
        const int64_t middle = (tile.group + end) / 2;
        if (group_start(p, middle) / height + room * middle <= slot)
            tile.group = middle;
        else
            end = middle;
    }
    const int64_t start = group_start(p, tile.group);
    const int64_t within = slot - (start / height + room * tile.group);
    tile.first = start + within * height;
    tile.count = within < 0 ? 0 : valid_part(group_start(p, tile.group + 1) - tile.first, height);
    return tile;
}

KB_FN void store_output(const matmul_params *p, int64_t group, int64_t row, int64_t column,
                        float sum) {
    if (p->bias)
        sum += load_value(p->dtype, p->bias, group * p->width + column);
    store_value(p->dtype, p->y, row * p->ld_y + column, sum);
}

#endif
