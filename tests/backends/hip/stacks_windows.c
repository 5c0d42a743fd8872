#include "tests/backends/hip/stacks.h"

#include <stdlib.h>
#include <windows.h>

static void *handles[FIBERS_PER_GROUP + 1];

void switch_to(uint32_t thread) {
    fiber.thread = thread;
    SwitchToFiber(handles[thread]);
}

static void WINAPI enter_fiber(void *unused) {
    (void)unused;
    fiber_main();
}

void start_fiber(uint32_t thread) {
    handles[thread] = CreateFiber(0, enter_fiber, NULL);
    if (!handles[thread])
        abort();
    switch_to(thread);
}

void become_launcher(void) {
    static _Thread_local void *own;
    own = own ? own : ConvertThreadToFiber(NULL);
    handles[LAUNCHER] = own;
}
