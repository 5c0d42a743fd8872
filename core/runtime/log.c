#include <stdio.h>

#include "core/runtime/context.h"

void context_log_list(const kbit_context *context, kbit_log_level level, const char *format,
                      va_list arguments) {
    if (level < KBIT_LOG_ERROR || level > context->options.log_level)
        return;
    char line[MESSAGE_CAPACITY];
    if (vsnprintf(line, sizeof line, format, arguments) < 0)
        return;
    /* File names and drivers' messages must neither break the line nor steer a terminal. */
    for (char *letter = line; *letter; letter++)
        if ((unsigned char)*letter < ' ' || *letter == '\x7f')
            *letter = ' ';
    if (context->options.log) {
        context->options.log(context->options.log_user, level, line);
        return;
    }
    const char *label = level == KBIT_LOG_ERROR  ? "error: "
                        : level == KBIT_LOG_WARN ? "warning: "
                                                 : "";
    fprintf(stderr, "kbit: %s%s\n", label, line);
}

void context_log(const kbit_context *context, kbit_log_level level, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    context_log_list(context, level, format, arguments);
    va_end(arguments);
}
