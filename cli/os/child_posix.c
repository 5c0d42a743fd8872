#include "cli/os/child.h"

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

#include "cli/os/clock.h"

/* A process that is stuck in a driver ignores even SIGKILL, so no wait for one is unbounded. */
static const double EXIT_SECONDS = 1.0;
static const double EXIT_POLL_SECONDS = 0.001;

_Noreturn static void be_child(const json_t *request, int pipe) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    dup2(STDERR_FILENO, STDOUT_FILENO); /* a driver's chatter must not spoil the result */
    child_serve(request, pipe);
    _exit(EXIT_SUCCESS);
}

ptrdiff_t child_read(void *pipe, int seconds, char *bytes, size_t room) {
    struct pollfd readable = {.fd = *(int *)pipe, .events = POLLIN};
    if (poll(&readable, 1, seconds * 1000) == 0)
        return -1;
    const ssize_t length = read(readable.fd, bytes, room);
    return length > 0 ? length : 0;
}

static bool reap(pid_t child, double seconds, int *status) {
    const double deadline = cli_now() + seconds;
    pid_t ended;
    while ((ended = waitpid(child, status, WNOHANG)) == 0 && cli_now() < deadline)
        cli_nap(EXIT_POLL_SECONDS);
    return ended != 0;
}

static void supervise(pid_t child, int pipe, int seconds, child_outcome *outcome) {
    const child_ending end = child_listen(&pipe, seconds, &outcome->report);
    int status = 0;
    const bool exited = reap(child, end == CHILD_SILENT ? 0 : EXIT_SECONDS, &status);
    if (!exited) {
        kill(child, SIGKILL);
        reap(child, EXIT_SECONDS, &status);
    }
    if (end == CHILD_FINISHED)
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

child_outcome child_run(const json_t *request, int seconds) {
    child_outcome outcome = {0};
    int ends[2] = {-1, -1};
    fflush(NULL);
    signal(SIGCHLD, SIG_DFL); /* if it was inherited as ignored, there would be no exit status */
    const pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (child == 0)
        be_child(request, ends[1]);
    if (child < 0)
        snprintf(outcome.failure, sizeof outcome.failure, "could not be probed (%s)",
                 strerror(errno));
    close(ends[1]);
    if (child > 0)
        supervise(child, ends[0], seconds, &outcome);
    close(ends[0]);
    return outcome;
}
