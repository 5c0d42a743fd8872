#ifndef KBIT_CLI_CLOCK_H
#define KBIT_CLI_CLOCK_H

/* A monotonic clock, in seconds. */
double cli_now(void);

/* For less than a second. A signal may cut it short. */
void cli_nap(double seconds);

#endif
