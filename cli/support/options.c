#include "cli/support/options.h"

#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdarg.h>
#include <string.h>
#include <strings.h>

#include "cli/support/output.h"

enum {
    MOST_OPTIONS = 32,
    FIRST_OPTION_CODE = 256, /* above every short option */
    HELP_COLUMN = 28,
    TEXT_CAPACITY = 1024,
};

int cli_usage_error(const cli_arguments *arguments, const char *format, ...) {
    char message[TEXT_CAPACITY];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    cli_fail("%s", message);
    cli_line(stderr, "'kbit %s --help' lists the options.", arguments->command);
    return EXIT_USAGE;
}

static void print_help(const char *command, const cli_syntax *syntax, const cli_option *options) {
    printf("Usage: kbit %s%s%s [OPTION]...\n\n%s\n\nOptions:\n", command,
           syntax->operands ? " " : "", syntax->operands ? syntax->operands : "",
           syntax->description);
    for (const cli_option *option = options; option->name; option++) {
        const int width =
            printf("  --%s %s", option->name, option->value_name ? option->value_name : "");
        printf("%*s%s\n", width < HELP_COLUMN ? HELP_COLUMN - width : 2, "", option->help);
    }
}

static int take_choice(const cli_arguments *arguments, const cli_option *option,
                       const char *value) {
    char valid[TEXT_CAPACITY] = "";
    for (int i = 0; option->choices[i]; i++) {
        if (strcasecmp(value, option->choices[i]) == 0) {
            *option->choice = i;
            return EXIT_SUCCESS;
        }
        const size_t used = strlen(valid);
        snprintf(valid + used, sizeof valid - used, "%s%s", i ? ", " : "", option->choices[i]);
    }
    return cli_usage_error(arguments, "--%s is '%.100s'; use one of %s", option->name, value,
                           valid);
}

static int take_integer(const cli_arguments *arguments, const cli_option *option,
                        const char *value) {
    char *end;
    errno = 0;
    const int64_t number = strtoll(value, &end, 10);
    if (errno || end == value || *end || number < option->least || number > option->most)
        return cli_usage_error(arguments,
                               "--%s is '%.100s'; use a whole number from %" PRId64 " to %" PRId64,
                               option->name, value, option->least, option->most);
    *option->integer = number;
    return EXIT_SUCCESS;
}

static int append(cli_list *list, const char *value) {
    const char **items = realloc(list->items, ((size_t)list->count + 1) * sizeof *items);
    if (!items)
        return cli_fail("out of memory");
    items[list->count++] = value;
    list->items = items;
    return EXIT_SUCCESS;
}

static int take_value(const cli_arguments *arguments, const cli_option *option, const char *value) {
    if (option->choice)
        return take_choice(arguments, option, value);
    if (option->integer)
        return take_integer(arguments, option, value);
    if (option->list)
        return append(option->list, value);
    if (option->text)
        *option->text = value;
    else if (option->flag)
        *option->flag = true;
    return EXIT_SUCCESS;
}

static int report_bad_option(const cli_arguments *arguments, int code, const char *word) {
    /* mingw-w64's getopt also gives ':' for a value too many. */
    if (code == ':' && !strchr(word, '='))
        return cli_usage_error(arguments, "%s needs a value", word);
    if (optopt >= FIRST_OPTION_CODE)
        return cli_usage_error(arguments, "%s: that option takes no value", word);
    if (optopt)
        return cli_usage_error(arguments, "unknown option -%c", optopt);
    return cli_usage_error(arguments, "unknown option %s", word);
}

static int read_options(cli_arguments *arguments, const cli_option *options, bool *help, int argc,
                        char **argv) {
    struct option known[MOST_OPTIONS + 1] = {0};
    for (int i = 0; options[i].name; i++) {
        const bool is_flag = options[i].flag != NULL;
        known[i] = (struct option){options[i].name, is_flag ? no_argument : required_argument, NULL,
                                   FIRST_OPTION_CODE + i};
    }
    int status = EXIT_SUCCESS;
    for (int code; !status && (code = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
        if (code == 'h')
            *help = true;
        else if (code >= FIRST_OPTION_CODE)
            status = take_value(arguments, &options[code - FIRST_OPTION_CODE], optarg);
        else
            status = report_bad_option(arguments, code, argv[optind - 1]);
    }
    arguments->operands = argv + optind;
    arguments->operand_count = argc - optind;
    return status;
}

static int check_operands(const cli_arguments *arguments, const cli_syntax *syntax) {
    if (arguments->operand_count < syntax->least_operands)
        return cli_usage_error(arguments, "%s needs %s", arguments->command, syntax->operands);
    if (arguments->operand_count > syntax->most_operands)
        return cli_usage_error(arguments, "unexpected argument '%s'",
                               arguments->operands[syntax->most_operands]);
    return EXIT_SUCCESS;
}

cli_arguments cli_parse(const cli_syntax *syntax, int argc, char **argv) {
    cli_arguments arguments = {.command = argv[0]};
    bool help = false;
    const cli_option common[] = {
        {"backend", "LIST", "devices to try, such as cuda:1,cpu (default: KBIT_BACKEND, or auto)",
         .text = &arguments.backend},
        {"json", NULL, "write the result as JSON", .flag = &arguments.json},
        {"help", NULL, "show this help", .flag = &help},
    };
    cli_option options[MOST_OPTIONS + 1] = {0};
    size_t count = 0;
    for (; syntax->options && syntax->options[count].name; count++) {
        if (count + sizeof common / sizeof *common == MOST_OPTIONS)
            exit(cli_fail("%s has more than %d options", arguments.command, MOST_OPTIONS));
        options[count] = syntax->options[count];
    }
    memcpy(options + count, common, sizeof common);

    int status = read_options(&arguments, options, &help, argc, argv);
    if (!status && help) {
        print_help(arguments.command, syntax, options);
        exit(EXIT_SUCCESS);
    }
    if (status || (status = check_operands(&arguments, syntax)))
        exit(status);
    return arguments;
}
