#ifndef KBIT_CLI_INTERRUPT_H
#define KBIT_CLI_INTERRUPT_H

#include <stdbool.h>

/* From now on Ctrl-C, SIGTERM and SIGHUP only set a flag, so that work can stop cleanly, and a file
 * past its size limit is a write error instead of a signal. */
void cli_catch_interrupts(void);

bool cli_interrupted(void);

/* Returns early when interrupted. */
void cli_sleep(double seconds);

#endif
