#include "tests/backends/hip/fibers.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/backends/hip/stacks.h"

typedef enum { STOP_EXCHANGE, STOP_BARRIER, STOP_END } stop;

fiber_state fiber;

static lane_slot slots[2][MOST_LANES];
static stop wave_stop, group_stop;
static kernel_function *current_kernel;
static const void *current_params;

static void agree(stop *shared, bool first, stop own) {
    if (first)
        *shared = own;
    if (*shared == own)
        return;
    fprintf(stderr, "stand-in: thread %u misses a barrier or a shuffle\n", fiber.thread);
    abort();
}

/* Two sets of slots let a lane write its next value while later lanes still read this one. */
const lane_slot *wave_exchange(void) {
    const uint32_t lane = fiber.thread & (fiber.wave_size - 1);
    const lane_slot *written = fiber.slots;
    agree(&wave_stop, lane == 0, STOP_EXCHANGE);
    if (lane + 1 < fiber.wave_size) {
        switch_to(fiber.thread + 1);
    } else {
        fiber.slots = slots[written == slots[0]];
        switch_to(fiber.thread - lane);
    }
    return written;
}

static void stop_with_group(stop kind, uint32_t after_last) {
    agree(&wave_stop, (fiber.thread & (fiber.wave_size - 1)) == 0, kind);
    agree(&group_stop, fiber.thread == 0, kind);
    switch_to(fiber.thread + 1 < FIBERS_PER_GROUP ? fiber.thread + 1 : after_last);
}

void fibers_barrier(void) {
    stop_with_group(STOP_BARRIER, 0);
}

void fiber_main(void) {
    switch_to(LAUNCHER);
    for (;;) {
        current_kernel(current_params);
        stop_with_group(STOP_END, LAUNCHER);
    }
}

void fibers_run(kernel_function *kernel, const void *params, uint32_t groups, uint32_t wave_size) {
    become_launcher();
    for (uint32_t thread = 0; !fiber.slots && thread < FIBERS_PER_GROUP; thread++)
        start_fiber(thread);
    current_kernel = kernel;
    current_params = params;
    fiber.slots = slots[0];
    fiber.groups = groups;
    fiber.wave_size = wave_size;
    /* Backwards, since a GPU promises no order. */
    for (fiber.group = groups; fiber.group-- > 0;) {
        fiber.thread = LAUNCHER;
        switch_to(0);
    }
}
