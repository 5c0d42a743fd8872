#include "cli/os/system.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

static void (*interrupt_notice)(void);

int main(int argc, char **argv) {
    return cli_main(argc, argv);
}

const char *cli_variable(const char *name) {
    return getenv(name);
}

void cli_default_variable(const char *name, const char *value) {
    setenv(name, value, 0);
}

bool cli_path_exists(const char *path) {
    return access(path, F_OK) == 0;
}

FILE *cli_open_file(const char *path) {
    return fopen(path, "rb");
}

bool cli_is_terminal(FILE *stream) {
    return isatty(fileno(stream));
}

int cli_terminal_columns(void) {
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 ? size.ws_col : 0;
}

static void handle_signal(int signal_number) {
    (void)signal_number;
    interrupt_notice();
}

void cli_on_interrupt(void (*notice)(void)) {
    interrupt_notice = notice;
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    const struct sigaction action = {.sa_handler = handle_signal, .sa_flags = SA_RESTART};
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) {
        struct sigaction previous;
        sigaction(signals[i], &action, &previous);
        if (signals[i] == SIGHUP && previous.sa_handler == SIG_IGN) /* under nohup */
            sigaction(signals[i], &previous, NULL);
    }
    signal(SIGXFSZ, SIG_IGN);
}
