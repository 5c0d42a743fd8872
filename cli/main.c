#include <errno.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/os/system.h"
#include "cli/support/options.h"
#include "cli/support/output.h"

typedef struct {
    const char *name;
    const char *summary;
    int (*run)(int argc, char **argv);
} command;

#define COMMAND_ENTRY(name, summary) {#name, summary, command_##name},
static const command commands[] = {CLI_COMMANDS(COMMAND_ENTRY){0}};

static void print_usage(FILE *stream) {
    fputs("Usage: kbit COMMAND [OPTION]...\n\nCommands:\n", stream);
    for (const command *entry = commands; entry->name; entry++)
        fprintf(stream, "  %-12s%s\n", entry->name, entry->summary);
    fputs("\n'kbit COMMAND --help' lists a command's options. 'kbit --version' gives the release.\n"
          "'python -m kbit compare' measures what quantizing cost.\n"
          "'python -m kbit tune' does for PyTorch's products what 'tune' does for the library's.\n",
          stream);
}

static int run_command(int argc, char **argv) {
    for (const command *entry = commands; entry->name; entry++)
        if (strcmp(argv[0], entry->name) == 0)
            return entry->run(argc, argv);
    if (strcmp(argv[0], "compare") == 0) {
        cli_fail("%s needs PyTorch, so it is in the Python package: python -m kbit %s", argv[0],
                 argv[0]);
        return EXIT_USAGE;
    }
    cli_fail("'%s' is not a command; a command comes first, then its options", argv[0]);
    print_usage(stderr);
    return EXIT_USAGE;
}

static int dispatch(int argc, char **argv) {
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    if (strcmp(argv[1], "--version") == 0) {
        printf("kbit %s\n", kbit_version());
        return EXIT_SUCCESS;
    }
    if (strcmp(argv[1], "--help") != 0 && strcmp(argv[1], "-h") != 0 &&
        strcmp(argv[1], "help") != 0)
        return run_command(argc - 1, argv + 1);
    if (argc > 2)
        return run_command(2, (char *[]){argv[2], "--help", NULL});
    print_usage(stdout);
    return EXIT_SUCCESS;
}

int cli_main(int argc, char **argv) {
    const int status = dispatch(argc, argv);
    if (fflush(stdout) != 0 || ferror(stdout))
        return cli_fail("cannot write the output: %s", strerror(errno));
    return status;
}
