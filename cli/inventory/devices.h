/* What `kbit doctor` and `kbit devices` say of a device. */
#ifndef KBIT_CLI_INVENTORY_DEVICES_H
#define KBIT_CLI_INVENTORY_DEVICES_H

#include "cli/support/members.h"
#include "kbit/kbit.h"

enum { ANY_DEVICE = -1 }; /* for kbit_context_lists */

/* Its facts, and those of its current figures that can be read. */
json_t *inventory_describe(kbit_device *device);

/* Sets the figures that could be read. */
void inventory_set_usage(json_t *entry, const kbit_device_usage *usage);

#endif
