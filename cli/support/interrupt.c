#include "cli/support/interrupt.h"

#include <math.h>
#include <stdatomic.h>

#include "cli/os/clock.h"
#include "cli/os/system.h"

/* The signal may go to another thread, so a sleeper looks this often. */
static const double LONGEST_NAP_SECONDS = 0.05;

static atomic_bool interrupted;

static void note_interrupt(void) {
    interrupted = true;
}

void cli_catch_interrupts(void) {
    cli_on_interrupt(note_interrupt);
}

bool cli_interrupted(void) {
    return interrupted;
}

void cli_sleep(double seconds) {
    const double end = cli_now() + seconds;
    for (double left; !interrupted && (left = end - cli_now()) > 0;)
        cli_nap(fmin(left, LONGEST_NAP_SECONDS));
}
