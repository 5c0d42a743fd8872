#include "tests/backends/hip/stacks.h"

#include <ucontext.h>

/* The odd part keeps the stacks from sharing cache sets. */
enum { STACK_BYTES = (64 << 10) + 320, JUMP_WORDS = 5 };

/* Other fibers run inside these functions, so a caller may assume nothing of what they change. */
#if __has_attribute(noipa)
#define OPAQUE __attribute__((noipa))
#else
#define OPAQUE __attribute__((noinline))
#endif

static void *jumps[FIBERS_PER_GROUP + 1][JUMP_WORDS];

/* swapcontext makes a system call, so it serves only to start the fibers. */
OPAQUE static void jump_to(uint32_t thread) {
    fiber.thread = thread;
    __builtin_longjmp(jumps[thread], 1);
}

OPAQUE void switch_to(uint32_t thread) {
    if (!__builtin_setjmp(jumps[fiber.thread]))
        jump_to(thread);
}

OPAQUE void start_fiber(uint32_t thread) {
    _Alignas(64) static char stacks[FIBERS_PER_GROUP][STACK_BYTES];
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stacks[thread], .ss_size = STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    fiber.thread = thread;
    if (!__builtin_setjmp(jumps[LAUNCHER]))
        setcontext(&context);
}

void become_launcher(void) {}
