/* One line on stderr, redrawn in place, with the rate and the time left. It shows only on a
 * terminal. Use it from one thread. */
#ifndef KBIT_CLI_PROGRESS_H
#define KBIT_CLI_PROGRESS_H

#include <stdbool.h>
#include <stdint.h>

#include "cli/os/clock.h"
#include "cli/support/status_line.h"

typedef struct {
    const char *label;
    const char *unit;
    double started, drawn;
    bool shown;
} cli_progress;

/* `label` is such as "quantizing". `unit` is what is counted, such as "cases"; NULL for bytes. */
cli_progress cli_progress_start(const char *label, const char *unit);

/* Cheap enough to call for every item. `item`, which may be NULL, names the work in hand. */
void cli_progress_update(cli_progress *progress, uint64_t done, uint64_t total, const char *item);

#endif
