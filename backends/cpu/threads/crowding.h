/* A team of threads cannot finish until the system has run every one of them, which on a crowded
 * machine takes milliseconds however small the job. After such a stall, jobs shorter than it stay
 * on the calling thread for a while. Times are in seconds.
 *
 * Callers may race: the worst outcome is a poor choice of threads. */
#ifndef KBIT_CPU_CROWDING_H
#define KBIT_CPU_CROWDING_H

#include <stdatomic.h>

#define SHORTEST_STALL 5e-4
#define LONGEST_PAUSE 1.0

typedef struct {
    _Atomic double stall, pause, until;
} cpu_crowding;

/* Jobs shorter than this should run alone; 0 if the machine does not seem crowded. */
static inline double crowding_patience(cpu_crowding *crowding, double now) {
    return now < crowding->until ? crowding->stall : 0.0;
}

/* `work` is the time that the team's threads spent on tasks, added up. A lone stall costs a pause
 * no longer than itself; the pause grows only while stalls take much of the time. */
static inline void crowding_note_team(cpu_crowding *crowding, double start, double end,
                                      double work) {
    const double stall = end - start - work;
    if (stall < SHORTEST_STALL)
        return;
    const double pause = start - crowding->until < 4 * stall ? 2 * crowding->pause + stall : stall;
    crowding->stall = stall;
    crowding->pause = pause < LONGEST_PAUSE ? pause : LONGEST_PAUSE;
    crowding->until = end + crowding->pause;
}

#endif
