#ifndef KBIT_CLI_DEVICE_H
#define KBIT_CLI_DEVICE_H

#include "cli/support/options.h"
#include "kbit/kbit.h"

/* A context that obeys --backend. NULL after it has reported the failure. */
kbit_context *cli_create_context(const cli_arguments *arguments);

/* Opens and prepares that context's default device. NULL after it has reported the failure. */
kbit_device *cli_open_device(const cli_arguments *arguments);

/* Destroys the device's context. NULL is ignored. */
void cli_close_device(kbit_device *device);

#endif
