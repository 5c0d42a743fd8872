/* How fibers.c gives each fiber a stack and switches between them, on each system. */
#ifndef KBIT_TESTS_HIP_STACKS_H
#define KBIT_TESTS_HIP_STACKS_H

#include "tests/backends/hip/fibers.h"

enum { LAUNCHER = FIBERS_PER_GROUP };

/* The calling thread is the launcher until another calls this. */
void become_launcher(void);

/* Runs fiber_main on a new stack, until that switches to the launcher. */
void start_fiber(uint32_t thread);
void fiber_main(void);

/* Sets fiber.thread. */
void switch_to(uint32_t thread);

#endif
