#include "cli/bench/bench.h"
#include "cli/support/output.h"

#define ROW_FORMAT "%-36s %-20s %9s %8s %8s %9s%s%s"

void bench_print_heading(const bench *b, const char *first, const char *last) {
    if (b->results)
        return;
    cli_line(stdout, "%s (%s), %s; copy rate %.1f GB/s, read and written", b->info.id, b->info.name,
             kbit_dtype_name(b->dtype), b->copy_rate / 1e9);
    cli_line(stdout, ROW_FORMAT, first, "kernel", "time", "GB/s", "of copy", "GFLOP/s",
             *last ? "  " : "", last);
}

json_t *bench_result_json(const bench *b, const bench_result *result, json_t *fields) {
    const double rate = result->bytes / result->seconds;
    if (result->kernel)
        json_object_set_new(fields, "kernel", cli_json_text(result->kernel));
    json_object_update_new(
        fields, json_pack("{so sI so so}", "seconds", cli_json_number(result->seconds), "bytes",
                          (json_int_t)result->bytes, "bytes_per_second", cli_json_number(rate),
                          "share_of_copy_rate", cli_json_number(rate / b->copy_rate)));
    if (result->flops > 0.0)
        json_object_set_new(fields, "flops_per_second",
                            cli_json_number(result->flops / result->seconds));
    return fields;
}

void bench_report(const bench *b, const char *label, const bench_result *result, const char *last,
                  json_t *fields) {
    if (b->results) {
        json_array_append_new(b->results, bench_result_json(b, result, fields));
        return;
    }
    json_decref(fields);
    const double rate = result->bytes / result->seconds;
    char cells[3][32] = {"", "", "-"};
    snprintf(cells[0], sizeof *cells, "%.1f", rate / 1e9);
    snprintf(cells[1], sizeof *cells, "%.0f%%", 100.0 * rate / b->copy_rate);
    if (result->flops > 0.0)
        snprintf(cells[2], sizeof *cells, "%.1f", result->flops / result->seconds / 1e9);
    cli_line(stdout, ROW_FORMAT, label, result->kernel ? result->kernel : "",
             cli_duration(result->seconds).text, cells[0], cells[1], cells[2], *last ? "  " : "",
             last);
    fflush(stdout);
}
