/* Reductions over `width` consecutive threads, a power of two up to GPU_GROUP, in a fixed order.
 * Every thread gets the result. Shuffles cover a team; wider ones go through `scratch`. */
#ifndef KBIT_GPU_REDUCE_H
#define KBIT_GPU_REDUCE_H

#include "backends/gpu/kernels/access.h"

#define GPU_TEAMS (GPU_GROUP / GPU_TEAM) /* the size of `scratch` */

/* A kernel that shuffles only through `reduce` may be built for waves smaller than a team. */
#if defined(KB_SUB_GROUP) && KB_SUB_GROUP < GPU_TEAM
#define REDUCE_LANES KB_SUB_GROUP
#else
#define REDUCE_LANES GPU_TEAM
#endif
#define REDUCE_SCRATCH (GPU_GROUP / REDUCE_LANES) /* the size of such a kernel's `scratch` */

#define REDUCE_MAX 0
#define REDUCE_ADD_INT 1
#define REDUCE_ADD_FLOAT 2

KB_FN uint32_t combine(int operation, uint32_t a, uint32_t b) {
    if (operation == REDUCE_ADD_FLOAT)
        return f32_bits(f32_from_bits(a) + f32_from_bits(b));
    return operation == REDUCE_MAX ? max_u32(a, b) : a + b;
}

KB_FN uint32_t reduce_in_team(int operation, uint32_t value, uint32_t width) {
    KB_UNROLL
    for (uint32_t mask = 1; mask < REDUCE_LANES; mask *= 2)
        if (mask < width)
            value = combine(operation, value, shuffle_xor(value, mask));
    return value;
}

KB_FN uint32_t reduce(int operation, uint32_t value, uint32_t width, KB_LOCAL uint32_t *scratch) {
    value = reduce_in_team(operation, value, width);
    if (width <= REDUCE_LANES)
        return value;
    const uint32_t team = thread_id() / REDUCE_LANES;
    const uint32_t teams = width / REDUCE_LANES;
    group_barrier();
    if (thread_id() % REDUCE_LANES == 0)
        scratch[team] = value;
    group_barrier();
#if REDUCE_LANES < GPU_TEAM
    const uint32_t first = team & ~(teams - 1);
    value = scratch[first + (thread_id() % REDUCE_LANES & (teams - 1))];
    for (uint32_t i = thread_id() % REDUCE_LANES + REDUCE_LANES; i < teams; i += REDUCE_LANES)
        value = combine(operation, value, scratch[first + i]);
#else
    value = scratch[(team & ~(teams - 1)) + (thread_id() & (teams - 1))];
#endif
    return reduce_in_team(operation, value, teams);
}

KB_FN float reduce_sum(float value, uint32_t width, KB_LOCAL uint32_t *scratch) {
    return f32_from_bits(reduce(REDUCE_ADD_FLOAT, f32_bits(value), width, scratch));
}

/* The absmax of the runs of `width` threads. */
KB_FN float reduce_absmax(const float *run, uint32_t width, KB_LOCAL uint32_t *scratch) {
    uint32_t largest = 0;
    KB_UNROLL
    for (int i = 0; i < GPU_RUN; i++)
        largest = max_u32(largest, f32_magnitude_bits(run[i]));
    return absmax_from_bits(reduce(REDUCE_MAX, largest, width, scratch));
}

#endif
