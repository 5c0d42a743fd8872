#include "cli/support/progress.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "cli/os/system.h"
#include "cli/support/output.h"

enum { LINE_CAPACITY = 256 };
static const double REDRAW_SECONDS = 0.1;

cli_progress cli_progress_start(const char *label, const char *unit) {
    return (cli_progress){label, unit, cli_now(), -INFINITY, cli_is_terminal(stderr)};
}

void cli_progress_update(cli_progress *progress, uint64_t done, uint64_t total, const char *item) {
    if (!progress->shown)
        return;
    const double now = cli_now();
    if (now - progress->drawn < REDRAW_SECONDS)
        return;
    progress->drawn = now;

    char pace[LINE_CAPACITY / 2] = "";
    if (done > 0 && done <= total && now > progress->started) {
        const double rate = (double)done / (now - progress->started);
        const cli_quantity left = cli_duration(fmax(1.0, ceil((double)(total - done) / rate)));
        if (progress->unit)
            snprintf(pace, sizeof pace, ", %.1f %s/s, %s left", rate, progress->unit, left.text);
        else
            snprintf(pace, sizeof pace, ", %s/s, %s left", cli_size(rate).text, left.text);
    }
    char line[LINE_CAPACITY];
    snprintf(line, sizeof line, "%s %3.0f%%%s  %s", progress->label,
             total ? floor(100.0 * (double)done / (double)total) : 0.0, pace, item ? item : "");
    cli_draw_status(line);
}
