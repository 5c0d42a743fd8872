/* The models that a conversion reads: SRC itself, or the chosen parts of a pipeline. */
#ifndef KBIT_CLI_SOURCES_H
#define KBIT_CLI_SOURCES_H

#include "cli/support/conversion.h"

kbit_status cli_open_sources(cli_conversion *conversion, const cli_request *request);

/* Of what a source became in DST. */
kbit_status cli_written_info(const cli_conversion *conversion, const cli_source *source,
                             kbit_checkpoint_info *info);

#endif
