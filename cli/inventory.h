/* What `kbit doctor` and `kbit devices` share: which devices to show, and what to say of one. */
#ifndef KBIT_CLI_INVENTORY_H
#define KBIT_CLI_INVENTORY_H

#include <jansson.h>
#include <stdbool.h>

#include "kbit/kbit.h"

enum { ANY_DEVICE = -1 };

/* Whether the context's preference list names that backend and device index, or has `auto`. */
bool inventory_wants(kbit_context *context, const char *backend, int index);

/* Its facts, and those of its current figures that can be read. */
json_t *inventory_describe(kbit_device *device);

/* A string member; "" if there is none. */
const char *member_text(const json_t *object, const char *key);

#endif
