/* Runs a group of GPU threads on one CPU thread, a fiber each. A wave runs until all its lanes
 * reach a barrier, so a kernel that lacks one reads stale data. One launch runs at a time. */
#ifndef KBIT_TESTS_HIP_FIBERS_H
#define KBIT_TESTS_HIP_FIBERS_H

#include <stdint.h>

enum { FIBERS_PER_GROUP = 256, MOST_LANES = 64, LANE_FLOATS = 32 };

/* What a lane shows to the others of its wave. */
typedef union {
    uint32_t word;
    float floats[LANE_FLOATS];
} lane_slot;

typedef struct {
    uint32_t thread, group, groups, wave_size;
    lane_slot *slots; /* the running lane writes slots[lane] before wave_exchange */
} fiber_state;

extern fiber_state fiber;

typedef void kernel_function(const void *params);

void fibers_run(kernel_function *kernel, const void *params, uint32_t groups, uint32_t wave_size);

/* Both abort unless every lane of the wave, or thread of the group, makes the same call. */
const lane_slot *wave_exchange(void);
void fibers_barrier(void);

#endif
