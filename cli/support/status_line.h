/* The last line of a terminal, on stderr, where progress is redrawn in place. */
#ifndef KBIT_CLI_STATUS_LINE_H
#define KBIT_CLI_STATUS_LINE_H

/* It may change `line`. */
void cli_draw_status(char *line);

/* Removes the line, if there is one. Call it when the work ends; output.h does so before it writes.
 */
void cli_progress_erase(void);

#endif
