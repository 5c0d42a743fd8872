/* The child writes each report to a pipe as one line of JSON, and an empty line when it is done. */
#include "cli/child.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/interrupt.h"
#include "cli/progress.h"

enum { LONGEST_REPORT = 1 << 20 };

/* A process that is stuck in a driver ignores even SIGKILL, so no wait for one is unbounded. */
static const double EXIT_SECONDS = 1.0;
static const double EXIT_POLL_SECONDS = 0.001;

typedef enum { FINISHED, CLOSED, SILENT } ending;

static FILE *to_parent;

void child_report(const json_t *report) {
    json_dumpf(report, to_parent, JSON_COMPACT);
    fputc('\n', to_parent);
    fflush(to_parent);
}

_Noreturn static void be_child(child_work *work, void *argument, int pipe) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    dup2(STDERR_FILENO, STDOUT_FILENO); /* a driver's chatter must not spoil the result */
    to_parent = fdopen(pipe, "w");
    if (!to_parent)
        _exit(EXIT_FAILURE);
    work(argument);
    fflush(stdout);
    fputc('\n', to_parent);
    fflush(to_parent);
    _exit(EXIT_SUCCESS);
}

static ending listen_to(int pipe, int seconds, json_t **report) {
    static char pending[LONGEST_REPORT];
    size_t used = 0;
    for (;;) {
        if (poll(&(struct pollfd){.fd = pipe, .events = POLLIN}, 1, seconds * 1000) == 0)
            return SILENT;
        const ssize_t length = read(pipe, pending + used, sizeof pending - used);
        if (length <= 0)
            return CLOSED;
        used += (size_t)length;
        for (const char *end; (end = memchr(pending, '\n', used));) {
            if (end == pending)
                return FINISHED;
            json_decref(*report);
            *report = json_loadb(pending, (size_t)(end - pending), 0, NULL);
            used -= (size_t)(end + 1 - pending);
            memmove(pending, end + 1, used);
        }
    }
}

static bool reap(pid_t child, double seconds, int *status) {
    const double deadline = cli_now() + seconds;
    pid_t ended;
    while ((ended = waitpid(child, status, WNOHANG)) == 0 && cli_now() < deadline)
        cli_sleep(EXIT_POLL_SECONDS);
    return ended != 0;
}

static void supervise(pid_t child, int pipe, int seconds, child_outcome *outcome) {
    const ending end = listen_to(pipe, seconds, &outcome->report);
    int status = 0;
    const bool exited = reap(child, end == SILENT ? 0 : EXIT_SECONDS, &status);
    if (!exited) {
        kill(child, SIGKILL);
        reap(child, EXIT_SECONDS, &status);
    }
    if (end == FINISHED)
        return;
    if (!exited)
        snprintf(outcome->failure, sizeof outcome->failure, "hung (timed out after %d s)", seconds);
    else if (WIFSIGNALED(status))
        snprintf(outcome->failure, sizeof outcome->failure, "crashed (signal %d, %s)",
                 WTERMSIG(status), strsignal(WTERMSIG(status)));
    else
        snprintf(outcome->failure, sizeof outcome->failure, "ended the process (exit status %d)",
                 WEXITSTATUS(status));
}

child_outcome child_run(child_work *work, void *argument, int seconds) {
    child_outcome outcome = {0};
    int ends[2] = {-1, -1};
    fflush(NULL);
    signal(SIGCHLD, SIG_DFL); /* if it was inherited as ignored, there would be no exit status */
    const pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (child == 0)
        be_child(work, argument, ends[1]);
    if (child < 0)
        snprintf(outcome.failure, sizeof outcome.failure, "could not be probed (%s)",
                 strerror(errno));
    close(ends[1]);
    if (child > 0)
        supervise(child, ends[0], seconds, &outcome);
    close(ends[0]);
    return outcome;
}
