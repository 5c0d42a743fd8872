/* Models that are named as on the Hugging Face hub: ORGANIZATION/NAME, and then perhaps @REVISION.
 * The command only reads the hub's cache. The Python package downloads before it starts this. */
#ifndef KBIT_CLI_HUB_H
#define KBIT_CLI_HUB_H

#include "kbit/checkpoint.h"

typedef struct {
    char text[4096];
} cli_model_path;

/* Where no such path exists and *model is a hub name, points it at the cached folder, in `room`.
 * *model may be NULL. Fails, with the command that downloads it, if the cache lacks the model. */
kbit_status cli_locate_model(const char **model, cli_model_path *room);

/* Opens a path or a hub name. */
kbit_status cli_open_model(const char *model, kbit_checkpoint **checkpoint);

#endif
