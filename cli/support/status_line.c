#include "cli/support/status_line.h"

#include "cli/os/system.h"

enum { DEFAULT_COLUMNS = 80 };

static int drawn_width;

void cli_progress_erase(void) {
    if (drawn_width)
        fprintf(stderr, "\r%*s\r", drawn_width, "");
    drawn_width = 0;
}

/* Only ASCII, so that a byte is a column and the line never wraps. */
void cli_draw_status(char *line) {
    const int columns = cli_terminal_columns();
    const int room = (columns > 0 ? columns : DEFAULT_COLUMNS) - 1;
    int width = 0;
    for (; line[width] && width < room; width++)
        if (line[width] < ' ' || line[width] > '~')
            line[width] = '?';
    fprintf(stderr, "\r%-*.*s", drawn_width < room ? drawn_width : room, width, line);
    drawn_width = width;
}
