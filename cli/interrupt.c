#include "cli/interrupt.h"

#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "cli/progress.h"

/* The signal may go to another thread, so a sleeper looks this often. */
static const double LONGEST_NAP_SECONDS = 0.05;

static atomic_bool interrupted;

static void note_interrupt(int signal_number) {
    (void)signal_number;
    interrupted = true;
}

void cli_catch_interrupts(void) {
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    const struct sigaction action = {.sa_handler = note_interrupt, .sa_flags = SA_RESTART};
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) {
        struct sigaction previous;
        sigaction(signals[i], &action, &previous);
        if (signals[i] == SIGHUP && previous.sa_handler == SIG_IGN) /* under nohup */
            sigaction(signals[i], &previous, NULL);
    }
    signal(SIGXFSZ, SIG_IGN);
}

bool cli_interrupted(void) {
    return interrupted;
}

void cli_sleep(double seconds) {
    const double end = cli_now() + seconds;
    for (double left; !interrupted && (left = end - cli_now()) > 0;)
        nanosleep(&(struct timespec){.tv_nsec = (long)(fmin(left, LONGEST_NAP_SECONDS) * 1e9)},
                  NULL);
}
