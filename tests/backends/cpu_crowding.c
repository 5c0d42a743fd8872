/* The choice between a team of threads and one alone, on a simulated clock. */
#include "backends/cpu/threads/crowding.h"
#include "tests/unit.h"

enum { JOBS = 200000, THREADS = 8 };

#define STALL 0.02

/* The time for all jobs, when one team in `period` stalls. */
static double simulate(double work, int period) {
    cpu_crowding crowding = {0};
    const double start = 1000;
    double now = start;
    for (int job = 0, teams = 0; job < JOBS; job++) {
        if (work < crowding_patience(&crowding, now)) {
            now += work;
            continue;
        }
        const double end = now + work / THREADS + (++teams % period ? 0 : STALL);
        crowding_note_team(&crowding, now, end, work);
        now = end;
    }
    return now - start;
}

static void a_crowded_machine_runs_small_jobs_about_as_fast_as_one_thread(void **state) {
    (void)state;
    const double work = 1e-4;
    for (int period = 1; period <= 64; period *= 4)
        assert_true(simulate(work, period) < 1.05 * JOBS * work);
}

static void a_rare_stall_costs_at_most_twice_itself(void **state) {
    (void)state;
    enum { PERIOD = 20000, STALLS = JOBS / PERIOD };
    const double work = 1e-4;
    assert_true(simulate(work, PERIOD) < JOBS * work / THREADS + 2 * STALL * STALLS);
}

static void long_jobs_keep_their_threads(void **state) {
    (void)state;
    const double work = 0.1;
    assert_true(simulate(work, 1) < 1.001 * JOBS * (work / THREADS + STALL));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_crowded_machine_runs_small_jobs_about_as_fast_as_one_thread),
        cmocka_unit_test(a_rare_stall_costs_at_most_twice_itself),
        cmocka_unit_test(long_jobs_keep_their_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
