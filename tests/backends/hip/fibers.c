#include "tests/backends/hip/fibers.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

enum {
    /* The odd part keeps the stacks from sharing cache sets. */
    STACK_BYTES = (64 << 10) + 320,
    JUMP_WORDS = 5,
    LAUNCHER = FIBERS_PER_GROUP,
};

/* Other fibers run inside these functions, so a caller may assume nothing of what they change. */
#if __has_attribute(noipa)
#define OPAQUE __attribute__((noipa))
#else
#define OPAQUE __attribute__((noinline))
#endif

typedef enum { STOP_EXCHANGE, STOP_BARRIER, STOP_END } stop;

fiber_state fiber;

static void *jumps[FIBERS_PER_GROUP + 1][JUMP_WORDS];
static lane_slot slots[2][MOST_LANES];
static stop wave_stop, group_stop;
static kernel_function *current_kernel;
static const void *current_params;

/* swapcontext makes a system call, so it serves only to start the fibers. */
OPAQUE static void jump_to(uint32_t thread) {
    fiber.thread = thread;
    __builtin_longjmp(jumps[thread], 1);
}

OPAQUE static void switch_to(uint32_t thread) {
    if (!__builtin_setjmp(jumps[fiber.thread]))
        jump_to(thread);
}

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

static void fiber_main(void) {
    switch_to(LAUNCHER);
    for (;;) {
        current_kernel(current_params);
        stop_with_group(STOP_END, LAUNCHER);
    }
}

OPAQUE static void start_fiber(uint32_t thread) {
    _Alignas(64) static char stacks[FIBERS_PER_GROUP][STACK_BYTES];
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stacks[thread], .ss_size = STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    fiber.thread = thread;
    if (!__builtin_setjmp(jumps[LAUNCHER]))
        setcontext(&context);
}

void fibers_run(kernel_function *kernel, const void *params, uint32_t groups, uint32_t wave_size) {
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
