#include "cli/os/python.h"

#include <fcntl.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

json_t *cli_python_json(const char *module, const char *argument) {
    const char *program = PYTHON_PROGRAM;
    const char *words[] = {getenv(PYTHON_VARIABLE), "-c", program, module, argument, NULL};
    posix_spawn_file_actions_t actions;
    int ends[2];
    if (!words[0] || pipe2(ends, O_CLOEXEC) != 0)
        return NULL;
    pid_t child;
    bool started = posix_spawn_file_actions_init(&actions) == 0;
    if (started) {
        started = posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO) == 0 &&
                  posix_spawn(&child, words[0], &actions, NULL, (char **)words, environ) == 0;
        posix_spawn_file_actions_destroy(&actions);
    }
    close(ends[1]);
    json_t *answer = started ? json_loadfd(ends[0], 0, NULL) : NULL;
    close(ends[0]);
    if (started)
        waitpid(child, NULL, 0);
    return answer;
}
