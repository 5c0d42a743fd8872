/* Asks the installed transformers or diffusers about a model that the library's table lacks. */
#ifndef KBIT_CLI_DESCRIBE_H
#define KBIT_CLI_DESCRIBE_H

#include "kbit/checkpoint.h"

/* It does nothing unless the Python package started this command. Without an answer the library
 * guesses, so that is no failure. */
kbit_status cli_describe(kbit_checkpoint *model, const char *path);

#endif
