#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "check/suite.h"

enum { FAILURES_SHOWN_PER_KERNEL = 4 };

/* Keeps the rows of one op and tier together. NULL without memory. */
static check_row *row_for(check_report *report, kbit_op op, const char *tier, const char *kernel) {
    int place = report->row_count;
    for (int i = report->row_count - 1; i >= 0 && report->rows[i].op == op; i--) {
        if (strcmp(report->rows[i].tier, tier) != 0)
            continue;
        if (strncmp(report->rows[i].kernel, kernel, CHECK_NAME_SIZE - 1) == 0)
            return &report->rows[i];
        if (i + 1 < report->row_count && strcmp(report->rows[i + 1].tier, tier) != 0)
            place = i + 1;
    }
    check_row *rows = realloc(report->rows, (size_t)(report->row_count + 1) * sizeof *rows);
    if (!rows)
        return NULL;
    memmove(rows + place + 1, rows + place, (size_t)(report->row_count - place) * sizeof *rows);
    report->rows = rows;
    report->row_count++;
    rows[place] = (check_row){.op = op};
    snprintf(rows[place].tier, CHECK_NAME_SIZE, "%s", tier);
    snprintf(rows[place].kernel, CHECK_NAME_SIZE, "%s", kernel);
    return &rows[place];
}

void suite_record(check_suite *suite, const target *t, kbit_op op, const char *kernel,
                  const char *parameters, const char *problem) {
    const check_options *options = suite->options;
    check_row *row = row_for(suite->report, op, t->tier, kernel);
    ++*(problem ? &suite->report->failed : &suite->report->passed);
    if (row)
        ++*(problem ? &row->failed : &row->passed);
    if (!problem || !options->listen || (row && row->failed > FAILURES_SHOWN_PER_KERNEL))
        return;
    char line[2 * CHECK_LINE_SIZE];
    snprintf(line, sizeof line, "%s tier=%s kernel=%s %s: %s", kbit_op_name(op), t->tier, kernel,
             parameters, problem);
    options->listen(options->user, CHECK_FAILURE, line);
}

void suite_note_error(check_suite *suite, const target *t, kbit_status status, char *problem) {
    snprintf(problem, CHECK_LINE_SIZE, "%s error: %s", kbit_status_name(status), kbit_last_error());
    suite->device_lost = kbit_stream_synchronize(t->device, NULL) != KBIT_OK;
}

void suite_skip(check_suite *suite, const char *format, ...) {
    char line[CHECK_LINE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    if (suite->options->listen)
        suite->options->listen(suite->options->user, CHECK_SKIP, line);
}

void check_report_free(check_report *report) {
    free(report->rows);
    *report = (check_report){0};
}

void check_report_print(const check_report *report, FILE *out) {
    fprintf(out, "%s (%s)\n", report->device, report->device_name);
    fprintf(out, "%-25s %-12s %-32s %7s %7s\n", "op", "tier", "kernel", "passed", "failed");
    for (int i = 0; i < report->row_count; i++) {
        const check_row *row = &report->rows[i];
        fprintf(out, "%-25s %-12s %-32s %7" PRId64 " %7" PRId64 "\n", kbit_op_name(row->op),
                row->tier, row->kernel, row->passed, row->failed);
    }
    fprintf(out, "%" PRId64 " passed, %" PRId64 " failed\n", report->passed, report->failed);
}
